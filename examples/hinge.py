"""An algorithm of your own: DPO's margin under a hinge loss, which leaves a pair alone once it is won.

python -m rlhf.run algorithm=custom_offline algorithm.path=examples/hinge.py:loss algorithm.needs_reference=true
"""

from torch import Tensor

from rlhf.api import Reply


def loss(replies: list[Reply], beta: float = 0.1) -> dict[str, Tensor]:
    chosen, rejected = ((reply.logprobs - reply.reference_logprobs).sum() for reply in replies)
    margin = beta * (chosen - rejected)
    return {"loss": (1 - margin).relu(), "margin": margin}
