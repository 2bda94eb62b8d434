"""A reward of your own: the right sum, in few words.

python -m rlhf.run recipe=quickstart reward=function reward.function.path=examples/brevity.py:score
"""

import re


def score(completions: list[str], label: list[int], most_words: int = 8, **_: object) -> list[float]:
    """`label` is a column of the data. A right answer earns 1, and up to 0.5 more for being short."""
    rewards = []
    for text, answer in zip(completions, label, strict=True):
        is_right = re.findall(r"\d+", text)[-1:] == [str(answer)]
        rewards.append(is_right * (1 + 0.5 * max(0, 1 - len(text.split()) / most_words)))
    return rewards
