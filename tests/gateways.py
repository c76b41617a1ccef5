"""Sends requests through a `Gateway`, as the runner does."""

import asyncio
from dataclasses import replace

import tot_bench
from tot_bench.core import Backend, Completion, Request
from tot_bench.models.client import Gateway
from tot_bench.models.openai import OpenAI
from tot_bench.runner.invocation import ParsedArguments
from tot_bench.runner.scheduler import RunHooks, run_locally


class EchoBackend(Backend):
    """A user's own backend. It records each call in `echo_calls`, and returns unique completions."""

    async def complete(self, request):
        echo_calls.append(list(request.draws))
        call_count = len(echo_calls)
        await asyncio.sleep(0.005)
        return [Completion(f"{request.prompt} {call_count} {index}", 10, 5) for index in request.draws]


echo_calls = []


def create_openai_backend(server, **settings):
    return OpenAI(name="test", base_url=server.url, **settings)


def make_request(sample_indices=1, prompt="one two three", **fields):
    return Request(
        "value", prompt, range(sample_indices) if isinstance(sample_indices, int) else sample_indices, **fields
    )


def make_requests(count, sample_indices=1):
    return [make_request(sample_indices, example=str(index)) for index in range(count)]


async def complete_request(gateway, backend, request):
    binding = gateway.bind_model(backend, None, None)
    return await binding.model.complete(replace(request, sampling=binding.sampling))


def send_requests(backend, requests, cache_dir=None, **options):
    """Send `requests` concurrently. Return the gateway, and the completions or the error of each request."""

    async def run():
        async with Gateway(cache_dir, **options) as gateway:
            pending = [complete_request(gateway, backend, request) for request in requests]
            return gateway, await asyncio.wait_for(asyncio.gather(*pending, return_exceptions=True), 60)

    return asyncio.run(run())


def send_request(backend, request, cache_dir=None, **options):
    _, (outcome,) = send_requests(backend, [request], cache_dir, **options)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def run_episodes(output_directory, *overrides):
    """Run a sweep without its report, and return the episode table."""
    asyncio.run(run_locally(ParsedArguments([*overrides, f"out={output_directory}"]).run_config, RunHooks()))
    return tot_bench.load(output_directory).episodes


def get_texts(completions):
    return [completion.text for completion in completions]
