"""`tot-bench examples` copies these examples into ./examples, to start from."""

import shutil
import sys
from pathlib import Path

if __name__ == "__main__":
    try:
        shutil.copytree(Path(__file__).parent, "examples", ignore=shutil.ignore_patterns("__*"))
    except OSError as error:
        sys.exit(f"error: cannot create ./examples: {error.strerror}.")
    print("Copied to ./examples. Start with examples/README.md.")
