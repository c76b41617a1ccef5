"""Model runners. `UnpackedRunner` supports any causal model; `PackedRunner` computes shared prefixes only once.

`PackedRunner` stores keys and values in a prefix trie, and packs the new tokens of many prompts into one sequence. Each
token keeps its own position and attends only to its own prompt, so the logits equal those of an unpacked run.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.func import functional_call
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteriaList,
)

from .sampling import Sampler, sample_next_tokens
from .worker import TokenIds

KVCache = dict[int, torch.Tensor]  # for each layer: [key or value, row, head, position, channel]

# These architectures derive token order only from `position_ids` and the mask. ALiBi, sliding-window attention and
# recurrent layers use input indices, so packing would silently corrupt them. Each is tested against `UnpackedRunner`.
PACKABLE_MODEL_TYPES = frozenset(
    {"gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3", "smollm3"}
)
MAX_TOKENS_PER_PASS = 320  # saturates a CPU; attention within a pass is quadratic
GPU_PASS_FACTOR = 8  # a GPU needs longer passes, or launching kernels dominates
MAX_CACHED_TOKENS = 4096
KV_CACHE_GROWTH_TOKENS = 64  # spare capacity, so that the cache is rarely copied
ATTENTION_IMPLEMENTATION = "tot_bench"

# A context variable, because some architectures do not forward extra arguments to their attention layers.
_active_kv_cache: ContextVar[KVCache | None] = ContextVar("kv_cache", default=None)


@dataclass(eq=False, slots=True)
class TrieNode:
    token: int
    position: int
    parent: TrieNode | None = field(repr=False)
    keys_values: torch.Tensor | None = None  # [layer, key or value, head, channel]; None until computed

    def iter_ancestors(self) -> Iterator[TrieNode]:
        """Yield this node and then its ancestors."""
        node: TrieNode | None = self
        while node:
            yield node
            node = node.parent


class PrefixTrie:
    """An LRU cache of recently computed tokens, with their keys and values."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[tuple[TrieNode | None, int], TrieNode] = OrderedDict()  # least recently used first

    def insert(self, context: TokenIds) -> list[TrieNode]:
        """Insert `context` and return the node of each token. The nodes remain valid after eviction."""
        path, parent = [], None
        for position, token in enumerate(context):
            if (parent, token) not in self._nodes:
                self._nodes[parent, token] = TrieNode(token, position, parent)
            parent = self._nodes[parent, token]
            path.append(parent)
        for node in reversed(path):  # a parent is evicted after its children
            self._nodes.move_to_end((node.parent, node.token))
        while len(self._nodes) > max(MAX_CACHED_TOKENS, len(path)):
            self._nodes.popitem(last=False)
        return path


def build_tree_mask(new_nodes: Sequence[TrieNode]) -> tuple[list[TrieNode], np.ndarray]:
    """Return the cached ancestors of `new_nodes`, and a [new, cached + new] mask of each node's own ancestors.

    In `new_nodes`, ancestors must precede their descendants.
    """
    rows = {node: row for row, node in enumerate(new_nodes)}
    ancestors = (ancestor for node in new_nodes if node.parent not in rows for ancestor in node.iter_ancestors())
    cached_nodes = [node for node in dict.fromkeys(ancestors) if node not in rows]
    columns = {node: column for column, node in enumerate([*cached_nodes, *new_nodes])}
    mask = np.zeros((len(new_nodes), len(columns)), dtype=bool)
    for node, row in rows.items():
        if node.parent in rows:
            mask[row] = mask[rows[node.parent]]
            mask[row, columns[node]] = True
        else:
            mask[row, [columns[ancestor] for ancestor in node.iter_ancestors()]] = True
    return cached_nodes, mask


def install_attention(model: Any) -> None:
    """Install an attention function that uses our KV cache inside `use_kv_cache`, and standard SDPA elsewhere.

    transformers copies its whole cache at every step and, with a mask, again for each query head that shares a key.
    On a CPU those copies take longer than the forward pass.
    """
    AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)
    AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])  # type: ignore[no-untyped-call]
    model.set_attn_implementation(ATTENTION_IMPLEMENTATION)


@contextmanager
def use_kv_cache(cache: KVCache) -> Iterator[None]:
    """Make forward passes read `cache`, and write their keys and values to the last positions of their mask."""
    token = _active_kv_cache.set(cache)
    try:
        yield
    finally:
        _active_kv_cache.reset(token)


def _compute_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    **options: Any,
) -> Any:
    if (cache := _active_kv_cache.get()) is None:
        sdpa = AttentionInterface()["sdpa"]  # type: ignore[no-untyped-call]
        return sdpa(module, query, key, value, attention_mask, **options)
    batch_size, _, num_tokens, channels = query.shape
    end, layer = attention_mask.shape[-1], module.layer_idx
    new_kv = torch.stack([key, value])
    if cache.setdefault(layer, new_kv).shape[3] < end:
        cache[layer] = pad(cache[layer], (0, 0, 0, num_tokens + KV_CACHE_GROWTH_TOKENS))
    cache[layer][:, :, :, end - num_tokens : end] = new_kv
    keys, values = cache[layer][:, :, :, :end]

    # Query heads that share a key are treated as more queries of a single head.
    queries = query.reshape(batch_size, keys.shape[1], -1, channels)
    mask = attention_mask.repeat(1, 1, queries.shape[2] // num_tokens, 1)
    output = scaled_dot_product_attention(queries, keys, values, mask, scale=options.get("scaling"))
    return output.reshape(query.shape).transpose(1, 2).contiguous(), None


class UnpackedRunner:
    """Runs any causal model through the standard interface, without prefix sharing or padding."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def compute_next_logits(
        self, contexts: Collection[TokenIds], vocabulary: list[int]
    ) -> Iterator[tuple[TokenIds, torch.Tensor]]:
        """Yield each context with the next-token logits of the tokens in `vocabulary`."""
        remaining = set(contexts)
        while remaining:
            longest = max(remaining, key=len)
            prefixes = [context for context in remaining if context == longest[: len(context)]]  # these share one pass
            remaining.difference_update(prefixes)
            num_logits = len(longest) - min(map(len, prefixes)) + 1
            input_ids = torch.tensor([longest], device=self._model.device)
            logits = self._model(input_ids, use_cache=False, logits_to_keep=num_logits).logits[0]
            for prefix in prefixes:
                yield prefix, logits[len(prefix) - len(longest) - 1, vocabulary]

    def generate(self, samplers: Sequence[Sampler]) -> None:
        """Feed logits to each sampler until it is done."""
        by_length = defaultdict(list)
        for sampler in samplers:
            by_length[len(sampler.prompt)].append(sampler)
        for batch in by_length.values():
            self._generate_batch(batch)

    def _generate_batch(self, samplers: Sequence[Sampler]) -> None:
        def force_sampled_token(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            sample_next_tokens(samplers, scores)
            tokens = [sampler.tokens[-1:] for sampler in samplers]
            return torch.full_like(scores, -torch.inf).scatter(1, input_ids.new_tensor(tokens), 0.0)

        def get_done_mask(input_ids: torch.Tensor, scores: torch.Tensor, **_: Any) -> torch.Tensor:
            return torch.tensor([sampler.is_done for sampler in samplers], device=input_ids.device)

        # Replace the whole config, or the checkpoint's own top-k, penalties or beam search would apply.
        self._model.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
            max_new_tokens=max(sampler.max_tokens for sampler in samplers), pad_token_id=0
        )
        input_ids = torch.tensor([sampler.prompt for sampler in samplers], device=self._model.device)
        self._model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            logits_processor=LogitsProcessorList([force_sampled_token]),
            stopping_criteria=StoppingCriteriaList([get_done_mask]),
        )


def can_pack(config: Any) -> bool:
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in PACKABLE_MODEL_TYPES
        and not getattr(config, "sliding_window", None)
        and rope_type not in ("dynamic", "longrope")  # these rescale with the longest position in the pass
    )


class PackedRunner:
    """Has the interface and the results of `UnpackedRunner`, but computes shared prefixes only once."""

    def __init__(self, model: Any) -> None:
        install_attention(model)
        self._model = model
        self._trie = PrefixTrie()
        self._max_pass_tokens = MAX_TOKENS_PER_PASS * (1 if model.device.type == "cpu" else GPU_PASS_FACTOR)

    def compute_next_logits(
        self, contexts: Collection[TokenIds], vocabulary: list[int]
    ) -> Iterator[tuple[TokenIds, torch.Tensor]]:
        # Restrict the output layer to the rows in `vocabulary`.
        head = self._model.get_output_embeddings()
        name = next(name for name, module in self._model.named_children() if module is head)
        rows = {key: weights[vocabulary] for key, weights in head.named_parameters(prefix=name)}
        return ((context, logits) for context, _, logits in self._prefill(contexts, rows))

    def generate(self, samplers: Sequence[Sampler]) -> None:
        by_prompt = defaultdict(list)
        for sampler in samplers:
            by_prompt[sampler.prompt].append(sampler)
        unfinished: dict[Sampler, TrieNode] = {}
        for prompt, last_node, logits in self._prefill(by_prompt, {}):
            group = by_prompt[prompt]
            sample_next_tokens(group, logits.expand(len(group), -1))
            unfinished |= {sampler: last_node for sampler in group if not sampler.is_done}
        if unfinished:
            self._decode(list(unfinished), _build_padded_cache(list(unfinished.values())))

    def _prefill(
        self, contexts: Collection[TokenIds], weights: dict[str, torch.Tensor]
    ) -> Iterator[tuple[TokenIds, TrieNode, torch.Tensor]]:
        """Yield each context with its last node and next-token logits. `weights` override model parameters."""
        pending: dict[TrieNode, TokenIds | None] = {}  # parents first; the value is the context ending there
        for num_inserted, context in enumerate(sorted(contexts), start=1):
            *path, last = self._trie.insert(context)
            pending |= {node: None for node in path if node.keys_values is None and node not in pending}
            pending[last] = context  # even if it is cached, because logits are not stored
            while len(pending) >= self._max_pass_tokens or (pending and num_inserted == len(contexts)):
                new_nodes = list(pending)[: self._max_pass_tokens]
                end_rows = {
                    row: ended_context for row, node in enumerate(new_nodes) if (ended_context := pending.pop(node))
                }
                for row, logits in zip(end_rows, self._forward(new_nodes, list(end_rows), weights), strict=True):
                    yield end_rows[row], new_nodes[row], logits

    def _forward(
        self, new_nodes: Sequence[TrieNode], end_rows: list[int], weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """Compute the keys and values of `new_nodes` in one pass, and return the logits at `end_rows`."""
        cached_nodes, mask = build_tree_mask(new_nodes)
        cache = dict(enumerate(_concatenate_kv(cached_nodes)[:, :, None])) if cached_nodes else {}
        inputs = {
            "input_ids": self._to_long_tensor([[node.token for node in new_nodes]]),
            "position_ids": self._to_long_tensor([[node.position for node in new_nodes]]),
            "attention_mask": torch.from_numpy(mask)[None, None].to(self._model.device),
            "logits_to_keep": self._to_long_tensor(end_rows),
            "use_cache": False,
        }
        with use_kv_cache(cache):
            logits: torch.Tensor = functional_call(self._model, weights, kwargs=inputs, tie_weights=False).logits[0]
        computed = torch.stack([layer[:, 0, :, len(cached_nodes) : mask.shape[1]] for layer in cache.values()])
        for node, keys_values in zip(new_nodes, computed.unbind(3), strict=True):
            node.keys_values = keys_values.clone()  # a view would keep the whole pass in memory
        return logits

    def _decode(self, samplers: list[Sampler], cache: KVCache) -> None:
        """Generate one token per step for each sampler, removing finished samplers from the batch."""
        lengths = self._to_long_tensor([len(sampler.prompt) for sampler in samplers])
        mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]  # False at padding
        while samplers:
            mask = pad(mask, (0, 1), value=True)
            tokens = self._to_long_tensor([sampler.tokens[-1:] for sampler in samplers])
            positions = mask.sum(dim=1, keepdim=True) - 1
            with use_kv_cache(cache):
                step = self._model(tokens, position_ids=positions, attention_mask=mask[:, None, None], use_cache=False)
            sample_next_tokens(samplers, step.logits[:, 0])
            active_rows = [row for row, sampler in enumerate(samplers) if not sampler.is_done]
            if len(active_rows) < len(samplers):
                row_indices = self._to_long_tensor(active_rows)
                samplers, mask = [samplers[row] for row in active_rows], mask[row_indices]
                for layer in cache:
                    cache[layer] = cache[layer][:, row_indices]

    def _to_long_tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._model.device)


def _concatenate_kv(nodes: Sequence[TrieNode]) -> torch.Tensor:
    """Stack the keys and values of `nodes` as [layer, key or value, head, node, channel]."""
    return torch.stack([node.keys_values for node in nodes], dim=3)  # type: ignore[misc]


def _build_padded_cache(last_nodes: Sequence[TrieNode]) -> KVCache:
    """Build a KV cache with one right-padded row for each prompt."""
    width = max(node.position for node in last_nodes) + KV_CACHE_GROWTH_TOKENS
    prompts = {node: _concatenate_kv(list(node.iter_ancestors())) for node in set(last_nodes)}
    cache = {}
    for layer in range(len(prompts[last_nodes[0]])):
        rows = [pad(prompts[node][layer], (0, 0, 0, width - node.position - 1)) for node in last_nodes]
        cache[layer] = torch.stack(rows, dim=1)
    return cache
