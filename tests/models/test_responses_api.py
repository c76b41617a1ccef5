"""Tests the Responses API against a loopback server whose payloads are built from the SDK's types."""

import json
from dataclasses import dataclass

import pytest
from aiohttp import web
from gateways import create_openai_backend, get_texts, make_request, send_request, send_requests
from loopback import Loopback, make_error_response
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tot_bench.core import Price, UserError
from tot_bench.models import retry


@dataclass
class ResponsesServer(Loopback):
    """Serves only /v1/responses. Each completion has 100 reasoning tokens and 2 text tokens."""

    chat_error: tuple = (404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    failure_count: int = 0

    async def _handle(self, request):
        if request.path != "/v1/responses":
            return make_error_response(*self.chat_error)
        body = await request.json()
        self.bodies.append(body)
        assert body.keys() <= ResponseCreateParamsStreaming.__annotations__.keys()
        if "temperature" in body:
            return make_error_response(400, "Unsupported parameter: 'temperature' is not supported with this model.")
        response = self._build_response(body)
        if not body.get("stream"):
            return web.json_response(response)
        parts = [part for item in response["output"] for part in item.get("content") or ()]
        events = [{"type": "response.created", "response": response | {"status": "in_progress", "error": None}}]
        events += [{"type": "response.output_text.delta", "delta": char} for part in parts for char in part["text"]]
        events += [{"type": f"response.{response['status']}", "response": response}]
        text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")

    def _build_response(self, body):
        self.num_responses += 1
        part = {"type": "output_text", "text": f"answer {self.num_responses}", "annotations": []}
        message = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]}
        fields = {"status": "completed", "output": [{"type": "reasoning", "id": "r", "summary": []}, message]}
        output_tokens = min(102, body["max_output_tokens"])
        if output_tokens < 102:
            fields = {"status": "incomplete", "output": [], "incomplete_details": {"reason": "max_output_tokens"}}
        if self.num_responses <= self.failure_count:
            fields = {"status": "failed", "output": [], "error": {"code": "server_error", "message": "Try again"}}
        usage = {"input_tokens": 10, "output_tokens": output_tokens, "total_tokens": 10 + output_tokens}
        usage["input_tokens_details"] = {"cached_tokens": 4, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": min(100, output_tokens)}
        fields |= {"id": "r", "object": "response", "created_at": 0, "model": body["model"], "usage": usage}
        return Response(**fields, parallel_tool_calls=False, tool_choice="auto", tools=[]).model_dump(mode="json")


@pytest.mark.parametrize("max_tokens", [1000, None], ids=["json", "stream"])
@pytest.mark.parametrize(
    "chat_error",
    [ResponsesServer.chat_error, (400, "The chatCompletion operation does not work with the specified model, test.")],
    ids=["openai", "azure"],
)
def test_model_that_rejects_chat_completions_is_called_through_the_responses_api(max_tokens, chat_error):
    with ResponsesServer(chat_error=chat_error) as server:
        settings = {"dialect": "openai", "reasoning_effort": "high", "price": Price(input=1, output=10, cached=0)}
        model = create_openai_backend(server, max_tokens=max_tokens, **settings)
        gateway, (completions,) = send_requests(model, [make_request(3)])
    assert sorted(get_texts(completions)) == ["answer 1", "answer 2", "answer 3"]
    counts = {
        (item.prompt_tokens, item.cached_tokens, item.completion_tokens, item.reasoning_tokens) for item in completions
    }
    assert counts == {(10, 4, 102, 100)}
    assert gateway.billed_cost.usd == pytest.approx(3 * (6 + 1020) / 1e6)
    assert server.bodies[-1]["reasoning"] == {"effort": "high"} and server.bodies[-1]["store"] is False


@pytest.mark.parametrize("max_tokens", [1000, None], ids=["json", "stream"])
def test_failed_response_is_retried(max_tokens, monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.001)
    with ResponsesServer(failure_count=1) as server:
        completions = send_request(
            create_openai_backend(server, api="responses", max_tokens=max_tokens), make_request()
        )
    assert get_texts(completions) == ["answer 2"]


def test_incomplete_response_is_a_truncation():
    with ResponsesServer(chat_error=(500, "Not called")) as server:
        (completion,) = send_request(create_openai_backend(server, api="responses", max_tokens=50), make_request())
    assert (completion.text, completion.finish, completion.completion_tokens) == ("", "length", 50)


def test_api_chat_never_switches():
    with ResponsesServer() as server, pytest.raises(UserError, match="only supported in v1/responses"):
        send_request(create_openai_backend(server, api="chat"), make_request())
    assert not server.bodies
