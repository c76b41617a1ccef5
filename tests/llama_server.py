"""A real llama.cpp server on loopback, with SmolLM2-135M converted from the weights that other tests download.

The program is `llama-server` on the path, or the one that TOT_BENCH_LLAMA_SERVER names.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import transformers
from transformers_serve import SMALL_MODEL, STARTUP_TIMEOUT_SECONDS, ServerInfo

LLAMA_SERVER_PATH = shutil.which(os.environ.get("TOT_BENCH_LLAMA_SERVER", "llama-server"))

# The model's format plus a reasoning toggle. The model never generates the end tag, so only a budget ends reasoning.
CHAT_TEMPLATE = """\
{%- for message in messages -%}
{{ "<|im_start|>" + message.role + "\\n" }}
{%- if message.reasoning_content -%}{{ "<think>\\n" + message.reasoning_content + "\\n</think>\\n" }}{%- endif -%}
{{ message.content + "<|im_end|>\\n" }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ "<|im_start|>assistant\\n" + ("<think>\\n" if enable_thinking else "") }}
{%- endif -%}"""


def write_gguf(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL)
    writer = gguf.GGUFWriter(path, "llama")
    _add_shape(writer, model.config)
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(SMALL_MODEL))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach().float()  # conda-forge's build is several times slower in any other type
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels, not the halves of a head
            halves = weights.reshape(-1, 2, model.config.head_dim // 2, weights.shape[1])
            weights = halves.transpose(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


@contextmanager
def start_llama_server(directory):
    weights, log = directory / "model.gguf", directory / "server.log"
    write_gguf(weights)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [LLAMA_SERVER_PATH, "--model", weights, "--alias", "tiny", "--jinja"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", "1", "--parallel", "4", "--ctx-size", "4096", "--no-warmup"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as server:
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield ServerInfo("tiny", f"http://127.0.0.1:{port}/v1")
        finally:
            server.kill()
            weights.unlink()


def _is_ready(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False
