"""A problem small enough to trace manually: spell a word, one letter per step."""

import asyncio

from helpers import ScriptedModel

from tot_bench.core import Budget, ModelBinding, Problem, Prompts, Question, Search, Step

PROMPTS = Prompts()


class WordProblem(Problem):
    """A state is the letters so far, finished at `length` letters or a period. Its answer is its last letter.

    The verifier accepts `goal`, if set. With `concludes`, a final answer can be generated from an unfinished state.
    """

    def __init__(self, length=2, goal=None, concludes=False):
        super().__init__("Spell a word.", "", PROMPTS, max_depth=length, verify=goal is not None)
        self.goal = goal
        self.concludes = concludes

    def describe(self, state):
        return state

    def is_finished(self, state):
        return len(state) >= self.max_depth or state.endswith(".")

    def answer(self, state):
        return state.rstrip(".")[-1] if self.is_finished(state) else None

    def check(self, state):
        return float(state == self.goal) if self.is_finished(state) else None

    def feedback(self, state):
        return f"{state} is not the word" if self.check(state) == 0 else None

    def attempt(self, style):
        return Question(style, f"Write the word ({style}).", str, ("",))

    def propose(self, state):
        def parse_steps(text):
            return [Step(state + letters, letters) for letters in text.split()]

        return Question("propose", f"What follows '{state}'?", parse_steps, (state,))

    sample = propose

    def value(self, state):
        return [Question("value", f"Rate '{state}'.", lambda text: None if text == "?" else float(text), (state,))]

    def conclude(self, state):
        return Question("conclude", f"Finish '{state}'.", str, (state,)) if self.concludes else None


def create_word_model(scores, attempts=(), rewrites=None):
    """Return a model that proposes the states in `scores`, in order, and gives each its score."""

    def generate_text(request, index):
        state = request.states[0]
        match request.kind:
            case "propose":
                steps = [word[len(state) :] for word in scores if word != state and word.rstrip(".")[:-1] == state]
                return " ".join(steps)
            case "value":
                return str(scores[state])
            case "vote":
                return f"Best choice: {request.states.index(max(request.states, key=scores.get)) + 1}"
            case "reflect":
                return f"Avoid {state}."
            case "refine":
                return rewrites[state]
            case "conclude":
                return state + "z."
        return attempts[index]

    return ScriptedModel(generate_text)


def run_search(strategy, problem, model, *, seed=0, **budget):
    """Run `strategy`, and return the search, the submitted node and the stop reason."""
    binding = model if isinstance(model, ModelBinding) else ModelBinding(model)
    search = Search(problem, binding, budget=Budget(**budget), seed=seed)
    return search, *asyncio.run(strategy.run(search))


def get_visited_states(search):
    return [node.state for node in sorted((node for node in search.nodes if node.visit), key=lambda node: node.visit)]
