"""Tests Azure AD tokens. A fake replaces the default credential chain, which would query a cloud metadata address."""

import time

import pytest
from gateways import create_openai_backend, make_request, make_requests, send_request, send_requests
from loopback import Loopback

import tot_bench
from tot_bench.core import UserError

identity = pytest.importorskip("azure.identity.aio")

from azure.core.credentials import AccessToken  # noqa: E402
from azure.core.exceptions import ClientAuthenticationError  # noqa: E402


class FakeCredential:
    lifetime_seconds = 3600
    is_logged_in = True
    token_count = 0

    async def get_token(self, *scopes, **options):
        assert scopes == ("https://ai.azure.com/.default",)
        if not self.is_logged_in:
            raise ClientAuthenticationError("No credential is available.\nAttempted credentials: none")
        self.token_count += 1
        return AccessToken(f"access-token-{self.token_count}", int(time.time()) + self.lifetime_seconds)

    async def close(self):
        pass


@pytest.fixture(autouse=True)
def credential(monkeypatch):
    credential = FakeCredential()
    monkeypatch.setattr(identity, "DefaultAzureCredential", lambda: credential)
    return credential


@pytest.mark.parametrize(("lifetime_seconds", "expected"), [(3600, [1, 1, 1]), (1, [1, 2, 3])])
def test_token_is_reused_until_it_nears_expiry(credential, lifetime_seconds, expected):
    credential.lifetime_seconds = lifetime_seconds
    with Loopback() as server:
        send_requests(create_openai_backend(server, azure_ad=True, concurrency=1), make_requests(3))
    assert [headers["Authorization"] for headers in server.headers] == [f"Bearer access-token-{n}" for n in expected]


def test_errors_name_the_fix_and_omit_the_token(credential):
    with Loopback(key="another") as server:
        with pytest.raises(UserError, match=r"provided: \[key\].*az login"):
            send_request(create_openai_backend(server, azure_ad=True), make_request())
        credential.is_logged_in = False
        with pytest.raises(UserError, match=r"No credential is available\. Run `az login`"):
            send_request(create_openai_backend(server, azure_ad=True), make_request())


def test_token_is_not_sent_to_an_evaluator_on_another_server(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "http://127.0.0.1")
    with Loopback(lambda prompt, rng: f"Answer: {rng.random()}") as server, Loopback() as other_server:
        model = ["model=azure", "model.name=test", f"model.base_url={server.url}", "model.azure_ad=true"]
        tot_bench.solve("Why?", "strategy=best_of_k", *model, f"evaluator.base_url={other_server.url}")
    assert server.headers[0]["Authorization"].startswith("Bearer access-token")
    assert other_server.headers and not any("Authorization" in headers for headers in other_server.headers)
