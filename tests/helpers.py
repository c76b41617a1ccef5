"""Helpers shared by many tests. pytest adds this directory to `sys.path`."""

import asyncio
from dataclasses import dataclass, field

from tot_bench.core import Budget, Completion, ModelBinding, OfflineBackend, Search


@dataclass
class ScriptedModel:
    """A model whose completions come from `script(request, sample_index)`."""

    script: object
    requests: list = field(default_factory=list)

    async def complete(self, request):
        self.requests.append(request)
        return [Completion(self.script(request, index), 10, 5) for index in request.draws]


def run_strategy(strategy, task, example, model, *, seed=0, **budget):
    """Run one episode on a `ScriptedModel` or an `OfflineBackend`, and return the search and the submitted node."""
    binding = model.bind_model(task, example) if isinstance(model, OfflineBackend) else ModelBinding(model)
    search = Search(example.problem, binding, budget=Budget(**budget), example=example.id, seed=seed)
    submitted, _ = asyncio.run(strategy.run(search))
    return search, submitted
