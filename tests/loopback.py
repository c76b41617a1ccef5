"""An OpenAI-compatible loopback server with configurable quirks and errors of real servers.

    with Loopback(lambda prompt, rng: rng.choice(["sure", "impossible"]), quirks={"ignores_n"}) as server:
        run(f"model=openai model.name=test model.base_url={server.url}")
        assert server.completions == 15

It runs on its own thread, and any field may be changed while it runs. Each word counts as one token. Like vLLM, it
seeds choice i with `seed + i`, so completions are reproducible.
"""

import asyncio
import json
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from random import Random

from aiohttp import web

from tot_bench.models.cost_limit import PRICE_PROBE
from tot_bench.models.openai.duplicates import DUPLICATE_PROBE_PROMPT


def make_error_response(status, message, *, headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


def _has_multiple_choices(body):
    return body.get("n", 1) > 1


# Quirks that reject a request: the condition, the HTTP status and the error message.
REJECTION_QUIRKS = {
    "refuses_n": (_has_multiple_choices, 400, "Invalid n value (currently only n = 1 is supported)"),
    "refuses_n_with_500": (_has_multiple_choices, 500, "Only one completion choice is allowed"),
    "two_slots": (lambda body: body.get("n", 1) > 2, 400, "n_cmpl cannot be greater than the number of slots"),
    "refuses_greedy_n": (
        lambda body: _has_multiple_choices(body) and body.get("temperature") == 0,
        400,
        "n must be 1 when using greedy sampling",
    ),
    "refuses_max_tokens": (
        lambda body: "max_tokens" in body,
        400,
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
    ),
    "refuses_temperature": (
        lambda body: body.get("temperature", 1) != 1,
        400,
        "Unsupported value: 'temperature' only supports the default (1) with this model.",
    ),
    "refuses_seed": (lambda body: "seed" in body, 400, 'Invalid JSON payload received. Unknown name "seed"'),
    "refuses_stop": (lambda body: "stop" in body or "logprobs" in body, 400, "Unsupported parameter: 'stop'"),
}
# Quirks that expose reasoning: message fields from the reasoning, the answer text and whether the reasoning ended.
REASONING_FORMAT_QUIRKS = {
    "shows_reasoning": lambda reasoning, text, closed: {"reasoning_content": reasoning},
    "reasoning_field": lambda reasoning, text, closed: {"reasoning": reasoning},
    "think_tags": lambda reasoning, text, closed: {"content": f"<think>{reasoning}{'</think>' * closed}{text}"},
    "think_brackets": lambda reasoning, text, closed: {"content": f"[THINK]{reasoning}{'[/THINK]' * closed}{text}"},
    "opened_thought": lambda reasoning, text, closed: {"content": f"{reasoning}{'</think>' * closed}{text}"},
    "thinking_parts": lambda reasoning, text, closed: {
        "content": [
            {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]},
            {"type": "text", "text": text},
        ]
    },
}
QUIRKS = {
    *REJECTION_QUIRKS,
    *REASONING_FORMAT_QUIRKS,
    "ignores_n",
    "ignores_seed",
    "ignores_stream",
    "reads_only_max_tokens",
}
QUIRKS |= {"no_usage", "counts_first_choice", "obeys_thinking", "unbound_reasoning", "repeats_prefix", "gives_logprobs"}
QUIRKS |= {"streams_no_usage", "reports_length_as_stop", "shares_seed", "omits_reasoning_tokens"}

# An error may also be "drop", "hang", "billed_502", "billed_504", an HTTP status or an aiohttp response.
ERROR_RESPONSES = {
    "rate_limit": lambda: make_error_response(429, "Rate limit reached", headers={"Retry-After": "0"}),
    "no_quota": lambda: make_error_response(429, "You exceeded your current quota", code="insufficient_quota"),
    "no_credit": lambda: make_error_response(402, "Insufficient credits"),
    "unknown_model": lambda: make_error_response(404, "The model does not exist", code="model_not_found"),
    "error_in_200": lambda: make_error_response(200, "Provider returned error", code=502),
    "garbage": lambda: web.Response(text="<html>It works!</html>", content_type="text/html"),
    "prompt_filtered": lambda: make_error_response(400, "The prompt was filtered", code="content_filter"),
}


def fail_every(period, error):
    """Return an `error` function that fails every `period`-th request."""
    return lambda request_number, body: error if request_number % period == 0 else None


@dataclass(frozen=True)
class ReasoningCompletion:
    """A completion that follows `tokens` reasoning tokens."""

    tokens: int
    completion: object


@dataclass
class Loopback:
    # Returns text, None, (text, finish_reason) or a ReasoningCompletion.
    generate: object = lambda prompt, rng: f"draw {rng.random()}"
    quirks: set = field(default_factory=set)
    error: object = None  # an error, or `error(request_number, body)` that returns one or None; numbered from 1
    latency: float = 0.0
    key: str | None = None
    capacity: int | None = None  # concurrent requests beyond this get HTTP 429
    context: int | None = None  # limit on prompt tokens plus max_tokens
    reasoning: int = 0  # reasoning tokens per completion
    usage: object = field(default_factory=dict)  # merged into each response's usage; may be a function of it
    fields: dict = field(default_factory=dict)  # merged into each response
    models: list | None = None  # the entries of GET /v1/models; None responds with 404
    litellm_price: object = None  # imitates LiteLLM, which reports the cost of a non-streaming response in a header
    slots: int | None = None  # concurrent requests beyond this are queued, and run even if the client disconnects
    num_chunks: int = 2
    chunk_interval_seconds: float = 0.0
    port: int = 0
    counts_price_probe: bool = False  # if False, the probe bypasses `generate`, an `error` function and the counters
    accepts_duplicate_probe: bool = False  # if False, the probe is rejected and not counted

    requests: int = 0  # failed ones included
    num_responses: int = 0
    completions: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    in_flight: int = 0
    max_in_flight: int = 0
    bodies: list = field(default_factory=list, repr=False)
    headers: list = field(default_factory=list, repr=False)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        assert set(self.quirks) <= QUIRKS
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        """Shut down, dropping in-flight requests."""
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _start(self):
        self._rng = Random(self.requests)
        self._semaphore = asyncio.Semaphore(self.slots) if self.slots else nullcontext()
        server = web.Server(self._handle, handler_cancellation=not self.slots, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, request):
        if request.path == "/v1/models" and self.models is not None:
            return web.json_response({"object": "list", "data": self.models})
        if request.path != "/v1/chat/completions":
            return web.Response(status=404, text="Not Found")
        body = await request.json()
        if _get_prompt(body) == DUPLICATE_PROBE_PROMPT and not self.accepts_duplicate_probe:
            return make_error_response(400, "The probe is disabled")
        if (
            _get_prompt(body) == PRICE_PROBE.prompt
            and not self.counts_price_probe
            and self._find_rejection(request, body) is None
        ):
            probe_server = replace(self, generate=lambda prompt, rng: "1 " * 40)
            probe_server._rng = Random(0)
            if self.error is None or callable(self.error):
                payload = probe_server._build_response(body)
                return web.json_response(payload, headers=self._build_proxy_headers(payload))
        self.requests += 1
        self.bodies.append(body)
        self.headers.append(request.headers)
        error = self.error(self.requests, body) if callable(self.error) else self.error
        if (rejection := self._find_rejection(request, body)) is not None:
            return rejection
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            async with self._semaphore:
                await asyncio.sleep(3600 if error == "hang" else self.latency)
        finally:
            self.in_flight -= 1
        match error:
            case None if body.get("stream") and "ignores_stream" not in self.quirks:
                return await self._stream(request, self._build_response(body), body)
            case "billed_502" | "billed_504":
                self._build_response(body)
                return make_error_response(int(error[-3:]), "The upstream did not answer")
            case None:
                payload = self._build_response(body)
                return web.json_response(payload, headers=self._build_proxy_headers(payload))
            case "drop":
                request.transport.abort()
                return web.Response()
            case int():
                return make_error_response(error, "Something went wrong")
            case str():
                return ERROR_RESPONSES[error]()
        return error

    def _build_proxy_headers(self, payload=None):
        if not self.litellm_price:
            return {}
        counts = payload["usage"] if payload else {"prompt_tokens": 0, "completion_tokens": 0}
        cost = self.litellm_price.compute_cost(counts["prompt_tokens"], counts["completion_tokens"])
        return {"x-litellm-call-id": str(self.requests), "x-litellm-response-cost": str(cost)}

    def _find_rejection(self, request, body):
        api_key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.key and api_key != self.key:
            return make_error_response(401, f"Incorrect API key provided: {api_key}", code="invalid_api_key")
        if self.capacity and self.in_flight >= self.capacity:
            return ERROR_RESPONSES["rate_limit"]()
        for quirk, (applies, status, message) in REJECTION_QUIRKS.items():
            if quirk in self.quirks and applies(body):
                return make_error_response(status, message)
        if self.context and len(_get_prompt(body).split()) + (self._get_max_tokens(body) or 0) > self.context:
            return make_error_response(400, f"This model's maximum context length is {self.context} tokens.")
        return None

    def _get_max_tokens(self, body):
        if "reads_only_max_tokens" in self.quirks:
            return body.get("max_tokens")
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def _build_response(self, body):
        prompt, max_tokens = _get_prompt(body), self._get_max_tokens(body) or 10**9
        choices, token_counts, num_reasoning = [], [], 0
        for index in range(1 if "ignores_n" in self.quirks else body.get("n", 1)):
            seeded = "seed" in body and "ignores_seed" not in self.quirks
            offset = 0 if "shares_seed" in self.quirks else index
            seed = f"{body['seed'] + offset}|{prompt}".encode(errors="replace") if seeded else self._rng.random()
            choice, reasoning_tokens, text_tokens = self._build_choice(
                body, self.generate(prompt, Random(seed)), max_tokens
            )
            choices.append({"index": index, **choice})
            token_counts.append(reasoning_tokens + text_tokens)
            num_reasoning += reasoning_tokens
        prompt_tokens = sum(len(message["content"].split()) for message in body["messages"])
        self.num_responses += 1
        self.completions += len(choices)
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += sum(token_counts)
        reported_tokens = token_counts[0] if "counts_first_choice" in self.quirks else sum(token_counts)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reported_tokens,
            "total_tokens": prompt_tokens + reported_tokens,
        }
        if num_reasoning and not set(self.quirks) & {*REASONING_FORMAT_QUIRKS, "omits_reasoning_tokens"}:
            usage["completion_tokens_details"] = {"reasoning_tokens": num_reasoning}
        usage |= self.usage(usage) if callable(self.usage) else self.usage
        payload = {"id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": body["model"], **self.fields}
        if "counts_first_choice" in self.quirks:
            payload["timings"] = {"predicted_n": reported_tokens}
        return payload | {"choices": choices} | ({} if "no_usage" in self.quirks else {"usage": usage})

    def _build_choice(self, body, completion, max_tokens):
        """Return a choice, its reasoning token count and its text token count."""
        full_reasoning = self.reasoning
        if isinstance(completion, ReasoningCompletion):
            full_reasoning, completion = completion.tokens, completion.completion
        if "obeys_thinking" in self.quirks:
            budget = body.get("thinking_budget_tokens") or body.get("thinking_token_budget") or full_reasoning
            full_reasoning = min(full_reasoning, budget) * body.get("chat_template_kwargs", {}).get(
                "enable_thinking", True
            )
        max_tokens += full_reasoning if "unbound_reasoning" in self.quirks else 0
        text, finish = completion if isinstance(completion, tuple) else (completion, "stop")
        if body["messages"][-1]["role"] == "assistant" and "repeats_prefix" in self.quirks:
            text = body["messages"][-1]["content"] + text
        num_reasoning, words = min(full_reasoning, max_tokens), (text or "").split()
        if full_reasoning + len(words) > max_tokens:
            words = words[: max_tokens - num_reasoning]
            text, finish = " ".join(words) or None, "stop" if "reports_length_as_stop" in self.quirks else "length"
        message = {"role": "assistant", "content": text}
        for quirk, format_reasoning in REASONING_FORMAT_QUIRKS.items():
            if num_reasoning and quirk in self.quirks:
                message |= format_reasoning("hmm\n" * num_reasoning, text or "", num_reasoning < max_tokens)
        choice = {"message": message, "finish_reason": finish}
        if body.get("logprobs") and "gives_logprobs" in self.quirks:
            tokens = [{"token": word, "logprob": -0.5} for word in words]
            choice["logprobs"] = {"content": [token | {"top_logprobs": [token]} for token in tokens]}
        return choice, num_reasoning, len(words)

    async def _stream(self, request, payload, body):
        """Stream each message field in `num_chunks` chunks, with `chunk_interval_seconds` between events."""
        events = []
        for choice in payload["choices"]:
            for name, content in choice["message"].items():
                size = -(-len(content or "") // self.num_chunks) or 1
                chunks = [content[start : start + size] for start in range(0, len(content), size)] if content else []
                events += [{"choices": [{"index": choice["index"], "delta": {name: chunk}}]} for chunk in chunks]
            events.append({"choices": [{**choice, "message": None, "delta": {}}]})
        counts = body.get("stream_options", {}).get("include_usage") and "streams_no_usage" not in self.quirks
        events.append({**payload, "choices": [], "usage": payload.get("usage") if counts else None})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **self._build_proxy_headers()})
        await response.prepare(request)
        lines = [
            b": keep-alive\n\n",
            *(f"data: {json.dumps(event)}\n\n".encode() for event in events),
            b"data: [DONE]\n\n",
        ]
        for chunk in lines if self.chunk_interval_seconds else [b"".join(lines)]:
            await response.write(chunk)
            await asyncio.sleep(self.chunk_interval_seconds)
        return response


def _get_prompt(body):
    return next(message["content"] for message in reversed(body["messages"]) if message["role"] == "user")
