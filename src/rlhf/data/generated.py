"""Tasks that need no download. Each returns its rows by split."""

import random
from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import Any

Splits = dict[str, list[dict[str, Any]]]

_HELD_OUT = 512


def addition() -> Splits:
    """Sums of two two-digit numbers. A held-out pair is not trained on in either order."""
    draw = random.Random(0)
    pairs = [draw.sample(pair, 2) for pair in combinations_with_replacement(range(10, 100), 2)]
    draw.shuffle(pairs)
    rows = [{"prompt": f"What is {a} + {b}?", "label": a + b} for a, b in pairs]
    return {"train": rows[_HELD_OUT:], "test": rows[:_HELD_OUT]}


TASKS: dict[str, Callable[[], Splits]] = {"addition": addition}
