"""A custom backend that returns random completions, so it needs no API key. Call your client in `complete`."""

import re
from random import Random
from typing import ClassVar, Literal

from pydantic import PositiveInt

from tot_bench.core import Backend, Completion, Request


class Dice(Backend):
    # Omit these two class variables for a real model.
    source: ClassVar[Literal["live", "simulated", "replayed"]] = "simulated"
    free: ClassVar[bool] = True

    picks: PositiveInt = 6  # model.picks; like every field, part of the cache key

    async def complete(self, request: Request) -> list[Completion]:
        texts = [self.generate_text(request.prompt, Random(request.draw_key(index))) for index in request.draws]
        return [Completion(text, len(request.prompt.split()), len(text.split())) for text in texts]

    def generate_text(self, prompt: str, rng: Random) -> str:
        """Return `picks` random bullet points from `prompt`, followed by a random score."""
        bullets = re.findall(r"^- (.*)", prompt, re.MULTILINE) or ["no idea"]
        return "\n".join([*rng.choices(bullets, k=self.picks), f"Score: {rng.randint(1, 10)}"])
