"""The reward of `recipe=reversal`: the share of a list's words that a reply has in the right place."""

import statistics
from itertools import zip_longest


def score(solution_str: str, ground_truth: str) -> dict[str, float]:
    """Also logs whether the reply is wholly right, and whether it has the right words in any order."""
    given, wanted = solution_str.removeprefix("Reversed:").split(), ground_truth.split()
    return {
        "score": statistics.fmean(word == right for word, right in zip_longest(given, wanted)),
        "exact": given == wanted,
        "format": sorted(given) == sorted(wanted),
    }
