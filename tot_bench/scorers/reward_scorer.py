"""The base class of reward scorers, order-preserving normalisation of rewards, and reward model input formats."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import Field, PositiveInt

from tot_bench.core import (
    Backend,
    Completion,
    Kind,
    Message,
    Node,
    Problem,
    Question,
    RequestFailed,
    Score,
    Scorer,
    Settings,
    UserError,
)
from tot_bench.models.local import Device, Dtype

STEP_SEPARATOR = "\n\n"
SCORE_EPSILON = 1e-6  # margin at each end of [0, 1], which keeps out-of-range rewards distinct
MAX_LOGIT = math.log((1 - SCORE_EPSILON) / SCORE_EPSILON)

Rewards = tuple[float, ...]
RewardScale = Literal["logit", "probability", "any"]

# The built-in formats follow their model cards. chat: Skywork-Reward and most conversation classifiers.
# pair: OpenAssistant's DeBERTa and cross-encoders. qwen_prm: Qwen2.5-Math-PRM. rlhflow: RLHFlow's Llama3.1-8B-PRM.
RewardFormat = Literal["chat", "pair", "qwen_prm", "rlhflow", "template"]
FORMAT_PATTERNS: dict[RewardFormat, str] = {"qwen_prm": r"qwen.*math-prm", "rlhflow": r"prm-(deepseek|mistral)-data"}

QWEN_SYSTEM_PROMPT = "Please reason step by step, and put your final answer within \\boxed{}."
QWEN_STEP_TOKEN = "<extra_0>"
POSITIVE_LABEL, NEGATIVE_LABEL = "+", "-"


class RewardScorer(Scorer):
    """A scorer whose backend returns one reward for a partial solution, or one reward per step."""

    uses_system_prompt: ClassVar[bool] = False
    backend_class: ClassVar[type[Backend]]  # constructed from the settings that it shares with the scorer

    scale: RewardScale | None = None
    reduce: Literal["last", "min", "mean", "product"] = "last"

    _is_scale_known: bool = True  # False when neither the user nor the reward model declares it

    @property
    def default_scale(self) -> RewardScale:
        """The scale of the rewards when `scale` is not set."""
        return "logit"

    def check_scale(self, readings: Sequence[Sequence[Rewards | None]]) -> None:
        if not self._is_scale_known and (invalid := [raw for raw in readings[0][0] or () if not 0 <= raw <= 1]):
            raise UserError(
                f"The scorer {self.label} returned {invalid[0]:g}, which is outside [0, 1], and the strategy uses the "
                "magnitude of scores. Rescale them to [0, 1], or set scorer.scale: logit for logits, or any to keep "
                "only their order."
            )

    def backend(self, evaluator: Backend) -> Backend:
        return self._backend

    @cached_property
    def _backend(self) -> Backend:
        shared_fields = type(self).model_fields.keys() & self.backend_class.model_fields.keys()
        return self.backend_class(**{name: getattr(self, name) for name in shared_fields})

    def format_partial_solution(self, problem: Problem[Any], node: Node) -> str:
        return STEP_SEPARATOR.join(problem.steps(node.state))

    def questions(self, problem: Problem[Any], nodes: Sequence[Node]) -> Sequence[Sequence[Question[Rewards]]]:
        return [[self.build_question(problem, node)] for node in nodes]

    def build_question(self, problem: Problem[Any], node: Node) -> Question[Rewards]:
        statement, solution = problem.statement_for(node.state), self.format_partial_solution(problem, node)
        return Question(
            Kind.REWARD, statement, lambda text: None, (node.state,), prefix=solution, read_numbers=_parse_rewards
        )

    def score(self, problem: Problem[Any], readings: Sequence[Sequence[Rewards | None]]) -> Score:
        if not (rewards := readings[0][0]):
            return Score(None)
        scale = self.scale or self.default_scale
        if self.reduce in ("mean", "product") and len(rewards) > 1:
            probabilities = [normalize_reward(reward, scale) for reward in rewards]
            combined = fmean(probabilities) if self.reduce == "mean" else math.prod(probabilities)
            return Score(combined, combined)
        raw = min(rewards) if self.reduce == "min" else rewards[-1]
        return Score(normalize_reward(raw, scale), raw)


def build_reward_completion(rewards: Sequence[float], prompt_tokens: int) -> Completion:
    """Wrap `rewards` in a `Completion`, whose text displays them in the call table."""
    if any(map(math.isnan, rewards)):
        raise RequestFailed("the scorer returned NaN")
    text = " ".join(f"{reward:.6g}" for reward in rewards)
    return Completion(text, prompt_tokens=max(prompt_tokens, 1), rewards=tuple(rewards))


def _parse_rewards(completion: Completion) -> Rewards | None:
    return tuple(completion.rewards) or None


def normalize_reward(raw: float, scale: RewardScale) -> float:
    """Map `raw` to [0, 1], preserving order: a logit to its probability, other values in [0, 1] nearly unchanged."""
    if scale == "probability":
        if not 0 <= raw <= 1:
            raise UserError(f"scorer.scale=probability requires scores in [0, 1], got {raw:g}.")
        return raw
    low, high = (-MAX_LOGIT, MAX_LOGIT) if scale == "logit" else (0, 1)
    if raw > high:
        return 1 - _compress_tail(raw - high)
    if raw < low:
        return _compress_tail(low - raw)
    return 1 / (1 + math.exp(-raw)) if scale == "logit" else SCORE_EPSILON + raw * (1 - 2 * SCORE_EPSILON)


def _compress_tail(excess: float) -> float:
    """Map `excess` to a value that decays slowly to 0. A sigmoid would round every logit above 37 to 1."""
    return SCORE_EPSILON / (1 + math.log1p(excess))


class FormatSettings(Settings):
    template: str | None = None  # Jinja source or file path; renders the input from question, work and steps
    step_token: str | None = None  # requires `template`; a reward is read at each occurrence instead of at the end
    verdict_tokens: tuple[str, str] | None = None  # the positive and negative labels that a language model predicts

    @cached_property
    def template_text(self) -> str | None:
        if self.template is None or re.search(r"\{[{%]", self.template):
            return self.template
        try:
            return Path(self.template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"scorer.template: cannot read the file {self.template}.") from error

    def check_format(self, format_name: str) -> None:
        if self.template is None:
            if self.step_token:
                raise UserError("scorer.step_token requires scorer.template.")
            if self.verdict_tokens:
                raise UserError("scorer.verdict_tokens requires scorer.template.")
        elif format_name != "auto":
            raise UserError("Set scorer.format or scorer.template, not both.")
        elif (text := self.render_template("Q", ["first", "second"])) == self.render_template("Q", ["third", "fourth"]):
            raise UserError("scorer.template must render the solution, through `work` or `steps`.")
        elif self.step_token and self.step_token not in text:
            raise UserError("scorer.template must render scorer.step_token after each step.")

    def render_template(self, question: str, steps: Sequence[str]) -> str:
        question, *steps = _remove_step_token(self.step_token, [question, *steps])
        try:
            return self._template.render(question=question, work=STEP_SEPARATOR.join(steps), steps=steps)
        except jinja2.TemplateError as error:
            raise UserError(f"scorer.template: {error}. Available variables: question, work, steps.") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        return ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(self.template_text or "")


class RewardSettings(FormatSettings):
    """The settings of a reward model that runs in this process."""

    name: Annotated[str, Field(min_length=1)]
    revision: str | None = None
    format: Literal["auto", "chat", "pair", "qwen_prm", "rlhflow"] = "auto"
    device: Device = "auto"
    dtype: Dtype = "auto"
    concurrency: PositiveInt = 8  # batch size


def infer_format(name: str) -> RewardFormat | None:
    """Return the format that the model `name` implies, or None."""
    return next((key for key, pattern in FORMAT_PATTERNS.items() if re.search(pattern, name, re.I)), None)


def build_conversation(format: RewardFormat, question: str, steps: Sequence[str]) -> list[dict[str, str]]:
    """Build the chat messages for a format that uses the model's chat template."""
    if format == "qwen_prm":
        question, *steps = _remove_step_token(QWEN_STEP_TOKEN, [question, *steps])
        solution = "".join(step + QWEN_STEP_TOKEN for step in steps)
        messages = [Message("system", QWEN_SYSTEM_PROMPT), Message("user", question), Message("assistant", solution)]
    elif format == "rlhflow":
        messages = []
        for turn in [f"{question} {steps[0]}", *steps[1:]]:
            messages += [Message("user", turn), Message("assistant", POSITIVE_LABEL)]
    else:
        messages = [Message("user", question), Message("assistant", STEP_SEPARATOR.join(steps))]
    return [message._asdict() for message in messages]


def _remove_step_token(token: str | None, texts: Sequence[str]) -> list[str]:
    """Replace `token` in `texts` with a space, so that generated text cannot add step boundaries."""
    return [text.replace(token, " ") if token else text for text in texts]
