"""A policy loss of your own: a sigmoid in the place of PPO's clip, as in SAPO (arXiv:2511.20347).

python -m rlhf.run recipe=quickstart algorithm.loss=examples/soft_clip.py:loss algorithm.mini_batches=2
"""

from torch import Tensor


def loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    ratio = (logprobs - old_logprobs).exp()
    return -4 * (ratio - 1).sigmoid() * advantages
