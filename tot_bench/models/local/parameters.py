"""Counts a checkpoint's active parameters from its safetensors headers, without loading PyTorch or any weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


def read_active_parameters(name: str, revision: str | None, *, allow_download: bool = False) -> int | None:
    """Return the count for a directory or a Hub model, or None if its headers are unavailable.

    With `allow_download`, the headers of a model that is not yet in the Hub's cache are fetched.
    """
    import huggingface_hub as hub  # deferred to keep startup fast

    try:
        config_path = Path(name, "config.json")
        if not config_path.is_file():
            downloaded = hub.hf_hub_download(
                name, "config.json", revision=revision, local_files_only=not allow_download
            )
            config_path = Path(downloaded)
        if allow_download and not Path(name).is_dir():
            metadata = hub.get_safetensors_metadata(name, revision=revision)
        else:
            metadata = hub.get_local_safetensors_metadata(config_path.parent)
        config = json.loads(config_path.read_bytes())
    except Exception:  # the Hub client has no exception base class. Loading the model reports the cause
        return None
    tensors = {key: tensor for file in metadata.files_metadata.values() for key, tensor in file.tensors.items()}
    return count_active_parameters({key: tensor.parameter_count for key, tensor in tensors.items()}, config)


def count_active_parameters(tensor_sizes: Mapping[str, int], config: Mapping[str, Any]) -> int | None:
    """Sum `tensor_sizes`, counting tied embeddings once and only the experts that each token is routed to.

    Returns:
        None for a quantized checkpoint, whose tensors pack several parameters into each element.
    """
    config = {**config, **(config.get("text_config") or {})}
    if config.get("quantization_config"):
        return None
    total = sum(tensor_sizes.values())
    if config.get("tie_word_embeddings") and any("embed_tokens" in key for key in tensor_sizes):
        total -= tensor_sizes.get("lm_head.weight", 0)
    if num_experts := next((config[key] for key in EXPERT_COUNT_KEYS if config.get(key)), None):
        expert_total = sum(size for key, size in tensor_sizes.items() if ".experts." in key)
        if not (expert_total and config.get("num_experts_per_tok")):
            return None
        total -= expert_total - expert_total * config["num_experts_per_tok"] // num_experts
    return total
