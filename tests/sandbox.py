"""The marker for tests that need bubblewrap."""

import shutil

import pytest

requires_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
