"""Tests that one OpenRouter endpoint is pinned and recorded, against a loopback imitation of its routing."""

from dataclasses import dataclass, field
from itertools import count

import pytest
from aiohttp import web
from gateways import create_openai_backend, make_request, make_requests, run_episodes, send_request, send_requests
from loopback import Loopback, make_error_response

from tot_bench.core import UserError

ROUTED_PARAMETERS = {"max_tokens", "temperature", "seed", "stop", "top_k", "min_p"}


def make_endpoint(tag, price, lacks=(), **fields):
    provider, _, quantization = tag.partition("/")
    return {
        "tag": tag,
        "provider_name": provider.title(),
        "quantization": quantization,
        "pricing": {"completion": str(price)},
        "supported_parameters": sorted(ROUTED_PARAMETERS - set(lacks)),
        **fields,
    }


def make_endpoints():
    return [
        make_endpoint("alpha/bf16", 3e-6, lacks=["min_p"], max_completion_tokens=8192),
        make_endpoint("alpha/fp8", 1e-6, lacks=["seed", "top_k", "min_p"]),
        make_endpoint("beta/fp4", 2e-6, lacks=["min_p"]),
    ]


@dataclass
class Router(Loopback):
    """Balances requests over the endpoints that the request's `provider` object allows."""

    endpoints: list = field(default_factory=make_endpoints)
    lists_endpoints: bool = True
    served_tags: list = field(default_factory=list)
    counter: object = field(default_factory=count)

    async def _handle(self, request):
        if request.method == "GET":
            is_listed = self.lists_endpoints and request.path == "/v1/models/test/endpoints"
            return web.json_response({"data": {"endpoints": self.endpoints}}, status=200 if is_listed else 404)
        body = await request.json()
        only = body["provider"].get("only")
        candidates = [
            endpoint
            for endpoint in self.endpoints
            if (not only or endpoint["tag"] in only or endpoint["provider_name"] in only)
            and ROUTED_PARAMETERS & body.keys() <= set(endpoint["supported_parameters"])
            and body["max_tokens"] <= endpoint.get("max_completion_tokens", 10**6)
        ]
        assert body["provider"]["require_parameters"] is True
        if not candidates:
            return make_error_response(404, "No endpoints found that can handle the requested parameters.")
        endpoint = candidates[next(self.counter) % len(candidates)]
        self.served_tags.append(endpoint["tag"])
        self.fields = {"provider": endpoint["provider_name"]}
        return await super()._handle(request)


def test_one_endpoint_serves_a_sweep_and_later_runs_and_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "test-key")
    with Router() as server:
        overrides = ["task=game24", "strategy=io,cot", "model=openrouter", "model.name=test"]
        overrides += [f"model.base_url={server.url}", "strategy.samples=2"]
        run_episodes(tmp_path / "out", *overrides, "limit=2")
        server.endpoints.append(make_endpoint("gamma/fp8", 1e-9))
        episodes = run_episodes(tmp_path / "out", *overrides, "limit=4")
    assert set(server.served_tags) == {"alpha/fp8"} and server.completions == 16 and episodes.error.isna().all()
    assert set(episodes["model.served_model"]) == {"test via alpha/fp8"}


@pytest.mark.parametrize(
    ("settings", "expected_tag"),
    [
        ({"top_k": 20}, "beta/fp4"),
        ({"extra_body": {"provider": {"quantizations": ["bf16"]}}}, "alpha/bf16"),
        ({"extra_body": {"provider": {"only": ["Alpha"]}}}, "alpha/fp8"),
        ({"extra_body": {"provider": {"order": ["beta", "alpha"]}}}, "beta/fp4"),
        ({"extra_body": {"provider": {"ignore": ["alpha"]}}}, "beta/fp4"),
    ],
)
def test_endpoint_follows_the_sampling_settings_and_the_users_preferences(settings, expected_tag):
    with Router() as server:
        _, outcomes = send_requests(create_openai_backend(server, dialect="openrouter", **settings), make_requests(4))
    assert [completion.model for (completion,) in outcomes] == [f"test via {expected_tag}"] * 4
    assert server.served_tags == [expected_tag] * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_p": 0.1}, "Unset the sampling setting"),
        ({"extra_body": {"provider": {"only": ["delta"]}}}, "excludes all.*alpha/bf16, alpha/fp8, beta/fp4"),
    ],
)
def test_request_that_no_endpoint_supports_is_an_error(settings, message):
    with Router() as server, pytest.raises(UserError, match=message):
        send_request(create_openai_backend(server, dialect="openrouter", **settings), make_request())
    assert not server.served_tags


def test_without_a_listing_the_first_provider_is_pinned():
    with Router(lists_endpoints=False) as server:
        server.endpoints.reverse()
        model = create_openai_backend(server, dialect="openrouter", concurrency=1, max_tokens=100)
        _, outcomes = send_requests(model, make_requests(4))
    assert [completion.model for (completion,) in outcomes] == ["test via Beta"] * 4
