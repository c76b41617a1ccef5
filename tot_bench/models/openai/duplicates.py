"""Detection of a server that returns `n` copies of one sample, as SGLang does in its deterministic mode.

Identical choices alone prove nothing, because a confident model generates them too, and resampling those would bias
the samples toward disagreement. A probe whose samples almost never agree by chance tells the two cases apart.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from tot_bench.core import Request

from .. import faults
from ..adapter import BackendResponse
from ..cache import ModelCache
from .capabilities import PROBE_KIND

DUPLICATE_PROBE_PROMPT = "Write ten random, unrelated words."
DUPLICATE_PROBE_MAX_TOKENS = 32
METADATA_KEY = "duplicates choices"

SendProbe = Callable[[Request], Awaitable[BackendResponse]]  # makes one attempt, for all of `Request.draws`


class DuplicateDetector:
    def __init__(self, cache: ModelCache, send_probe: SendProbe) -> None:
        self._cache = cache
        self._send_probe = send_probe
        self._lock = asyncio.Lock()
        self._is_server_verified = False  # not cached: the server may be restarted with other options

    @property
    def duplicates_choices(self) -> bool:
        return bool(self._cache.get_metadata(METADATA_KEY))

    async def discard_duplicates(self, request: Request, response: BackendResponse) -> None:
        """Mark all choices of `response` but the first as failed if they are copies, so they are requested again."""
        if len(response.completions) < 2 or not request.sampling.temperature or response.failures:
            return
        if len(_get_distinct_outputs([response])) > 1:
            self._is_server_verified = True
            return
        async with self._lock:
            if not (self._is_server_verified or self.duplicates_choices):
                await self._probe_server(request, response.probes)
        if self.duplicates_choices:
            self._cache.record_adaptation("returns n copies of one sample, so each sample is a separate request")
            response.failures = dict.fromkeys(range(1, len(response.completions)), "duplicate")

    async def _probe_server(self, request: Request, responses: list[BackendResponse]) -> None:
        """Compare two choices of one request and, if they agree, a separate request. Append to `responses`."""
        sampling = replace(
            request.sampling, temperature=1.0, max_tokens=DUPLICATE_PROBE_MAX_TOKENS, stop=(), logprobs=None
        )
        try:
            for sample_indices in ([0, 1], [2]):
                responses.append(
                    await self._send_probe(Request(PROBE_KIND, DUPLICATE_PROBE_PROMPT, sample_indices, sampling))
                )
                if len(_get_distinct_outputs(responses[:1])) > 1:
                    break
        except faults.Fault as error:  # after a transient error, the next identical choices repeat the probe
            self._is_server_verified = isinstance(error, faults.InvalidRequestError)
            return
        if len(responses) > 1 and len(_get_distinct_outputs(responses)) > 1:
            self._cache.set_metadata(METADATA_KEY, True)
        else:
            self._is_server_verified = True


def _get_distinct_outputs(responses: Sequence[BackendResponse]) -> set[tuple[str, str]]:
    return {(completion.reasoning, completion.text) for response in responses for completion in response.completions}
