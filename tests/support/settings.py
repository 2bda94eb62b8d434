"""Typed settings and samples for tests of single components."""

import torch

from rlhf.config.command_line import plan
from rlhf.config.validation import validate
from rlhf.protocols import Model
from rlhf.rewards.base import RewardContext
from rlhf.train.progress import ProgressDisplay
from rlhf.types import Completion, Prompt, Response, StepInfo

QUIET = ProgressDisplay(lambda _: None, is_shown=False)
CLOCK = StepInfo(done=0, total=1)
SUPPLIES = RewardContext(max_new_tokens=20)


def job(*overrides):
    (composition,) = plan(overrides)
    return validate(composition)


class OneWeight(torch.nn.Linear, Model):
    """A model whose only weight is 1."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        torch.nn.init.ones_(self.weight)

    def stored(self):
        return dict(self.named_parameters())

    def load_whole(self, *_, **__):
        return self


def learner(*overrides):
    settings, model = job("strategy=single", *overrides), OneWeight()
    return settings.strategy.build(settings.cluster.ranks(), settings.optimizer).train(model), model.weight


def response(text, label=None, *, content="Question?", finished=True, **columns):
    prompt = Prompt("data.jsonl, line 1", content, str(content), [1], label, {"prompt": content, **columns})
    return Response(prompt, Completion([7, 2], [-1.0, -1.0], "eos" if finished else "length"), text)
