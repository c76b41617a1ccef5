"""A real LiteLLM proxy on loopback. The program is the `litellm` that TOT_BENCH_LITELLM names.

It runs from a virtual environment of its own, so that its many dependencies do not constrain ours.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

LITELLM_PATH = shutil.which(os.environ.get("TOT_BENCH_LITELLM", ""))
MASTER_KEY = "sk-loopback-master-key"
STARTUP_TIMEOUT_SECONDS = 300
# Each of these would otherwise be downloaded.
BUNDLED_DATA = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


@contextmanager
def start_litellm_proxy(directory, parameters_by_alias):
    """Yield the base URL of a proxy that serves each alias with its `litellm_params`."""
    config, log = directory / "config.yaml", directory / "proxy.log"
    models = [{"model_name": alias, "litellm_params": parameters} for alias, parameters in parameters_by_alias.items()]
    settings = {"general_settings": {"master_key": MASTER_KEY}, "router_settings": {"num_retries": 0}}
    config.write_text(json.dumps({"model_list": models, "litellm_settings": {"telemetry": False}, **settings}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [LITELLM_PATH, "--config", config, "--host", "127.0.0.1", "--port", str(port), "--telemetry", "False"]
    environment = {f"LITELLM_LOCAL_{name}": "True" for name in BUNDLED_DATA}
    environment |= {"HOME": str(directory), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=directory) as proxy,
    ):
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not _is_listening(port):
                if proxy.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"litellm did not start:\n{log.read_text()}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            proxy.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
