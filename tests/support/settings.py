"""Typed settings and samples for tests of single components."""

from rlhf.config.command_line import plan
from rlhf.config.validation import validate
from rlhf.types import Clock, Completion, Prompt, Response

CLOCK = Clock(done=0, total=1)


def job(*overrides):
    (composition,) = plan(overrides)
    return validate(composition)


def response(text, label=None, *, content="Question?", finished=True, **columns):
    prompt = Prompt("data.jsonl, line 1", content, str(content), [1], label, {"prompt": content, **columns})
    return Response(prompt, Completion([7, 2], [-1.0, -1.0], "eos" if finished else "length"), text)
