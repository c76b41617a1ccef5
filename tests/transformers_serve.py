"""A real `transformers serve` on loopback.

with start_transformers_server() as server:
    run(f"model=openai model.name={server.model} model.base_url={server.url}")
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTUP_TIMEOUT_SECONDS = 300
MODEL_FILES = ["config.json", "generation_*", "token*", "special_*", "*.safetensors"]
# HF_HUB_ETAG_TIMEOUT overrides the `etag_timeout` argument, and httpx2 raises OverflowError above about 24 days.
HUB_TIMEOUTS = {"HF_HUB_ETAG_TIMEOUT": "60", "HF_HUB_DOWNLOAD_TIMEOUT": "60"}


@dataclass(frozen=True)
class ServerInfo:
    model: str
    url: str


@contextmanager
def start_transformers_server(model=SMALL_MODEL):
    _download_model(model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, env=offline, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"transformers serve did not start:\n{log.read()}")
                time.sleep(0.2)
            yield ServerInfo(model, f"http://127.0.0.1:{port}/v1")
        finally:
            server.kill()


def _download_model(model):
    """Download `model` so that the server can run offline. huggingface_hub reads its timeouts at import."""
    program = f"import huggingface_hub as hub; hub.snapshot_download({model!r}, allow_patterns={MODEL_FILES!r})"
    subprocess.run([sys.executable, "-c", program], env=os.environ | HUB_TIMEOUTS, check=True)


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
