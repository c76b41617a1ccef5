"""`model=replay`: GPT-4 completions from the Tree of Thoughts authors' logs. Token counts are estimates."""

from typing import ClassVar, Literal, Self

from tot_bench.core import Example, Model, OfflineBackend, Price, Strategy, Task

GPT4_2023_PRICE = Price(input=30, output=60)


class Replay(OfflineBackend):
    source: ClassVar[Literal["live", "simulated", "replayed"]] = "replayed"

    run: str | None = None

    def known_price(self) -> Price:
        return self.price or GPT4_2023_PRICE

    def resolve_for_job(self, task: Task, strategy: Strategy) -> Self:
        run = self.run or task.get_default_replay_run(is_pruning_disabled=strategy.is_pruning_disabled)
        return self if run == self.run else self.model_copy(update={"run": run})

    def create_model(self, task: Task, example: Example) -> Model:
        return task.create_replay_model(example, self.run)
