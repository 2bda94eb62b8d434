"""An advantage of your own: the distance from the group's median, which one outlier can't move.

python -m rlhf.run recipe=quickstart algorithm.advantage=examples/median_advantage.py:advantage
"""

from torch import Tensor


def advantage(rewards: Tensor) -> Tensor:
    return rewards - rewards.quantile(0.5)
