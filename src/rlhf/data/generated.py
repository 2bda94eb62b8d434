"""Tasks that need no download. Each returns its rows by split."""

import random
from collections.abc import Callable
from itertools import combinations
from typing import Any

Splits = dict[str, list[dict[str, Any]]]

_HELD_OUT_PAIRS = 50


def addition() -> Splits:
    """Sums of two different numbers from 1 to 20. A held-out pair is not trained on in either order."""
    pairs = list(combinations(range(1, 21), 2))
    random.Random(0).shuffle(pairs)
    rows = [{"prompt": f"What is {a} + {b}?", "label": a + b} for pair in pairs for a, b in (pair, pair[::-1])]
    return {"train": rows[2 * _HELD_OUT_PAIRS :], "test": rows[: 2 * _HELD_OUT_PAIRS]}


TASKS: dict[str, Callable[[], Splits]] = {"addition": addition}
