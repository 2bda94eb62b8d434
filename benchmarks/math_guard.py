"""What the maths reward's time-out guard costs: python benchmarks/math_guard.py SOLUTIONS.jsonl

The file is GSM8K's example model solutions. Each row has `ground_truth`, and a {"solution", "is_correct"} a model.
Every side runs in a new process, since Math-Verify caches what it has parsed. Start-up isn't timed.
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import time
from contextlib import closing
from functools import partial
from itertools import starmap
from pathlib import Path

from math_verify import parse, verify

from rlhf.rewards.math_verifier.answers import label_answer, response_answer
from rlhf.rewards.math_verifier.equivalence import equivalent
from rlhf.rewards.math_verifier.notation import normalize
from rlhf.rewards.math_verifier.symbolic import SymbolicVerifier

TIMEOUT_SECONDS = 5
STEP = 128
WARM_UP = (r"\frac{x}{2}", "x/2")


def timed(decide, pairs):
    """`decide` takes a step's worth of answers."""
    decide([WARM_UP])
    start = time.perf_counter()
    verdicts = [bool(each) for at in range(0, len(pairs), STEP) for each in decide(pairs[at : at + STEP])]
    return time.perf_counter() - start, verdicts


def answers(pairs):
    found = [(response_answer(text, numeric=True) or "", label_answer(label)) for text, label in pairs]
    return [(normalize(answer), normalize(label)) for answer, label in found]


def bare(pairs):
    def decide(text, label):
        return verify(parse(label, parsing_timeout=None), parse(text, parsing_timeout=None), timeout_seconds=None)

    logging.disable()
    return timed(partial(starmap, decide), [(text, label_answer(label)) for text, label in pairs])


def whole_reward(pairs):
    # These import torch, which the other sides needn't wait for.
    from rlhf.rewards.base import RewardContext
    from rlhf.rewards.math import MathSettings
    from rlhf.types import Completion, Prompt, Response, StepInfo

    def decide(pairs):
        ended = Completion([], [], "eos")
        responses = [Response(Prompt("", "", "", [], label, {}), ended, text) for text, label in pairs]
        return reward.score(responses, StepInfo(0, 1)).values

    settings = MathSettings(kind="math", weight=1, require_finished=False, timeout_seconds=TIMEOUT_SECONDS)
    with closing(settings.build("math", RewardContext(max_new_tokens=None))) as reward:
        return timed(decide, pairs)


def unguarded_comparison(pairs):
    logging.disable()
    return timed(partial(starmap, equivalent), answers(pairs))


def guarded_comparison(pairs):
    """Every answer goes to the worker, also those that the reward would decide exactly."""
    with closing(SymbolicVerifier(TIMEOUT_SECONDS)) as verifier:
        return timed(verifier.decide, answers(pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = map(json.loads, options.solutions.read_text(encoding="utf-8").splitlines())
    cases = [(each, row["ground_truth"]) for row in rows for each in row.values() if isinstance(each, dict)]
    pairs = [(each["solution"], label) for each, label in cases]
    times = {side: [] for side in (bare, whole_reward, unguarded_comparison, guarded_comparison)}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(options.repeats):
            for side, taken in times.items():
                seconds, verdicts = pool.apply(side, (pairs,))
                taken.append(seconds)
                agreed = sum(ours == each["is_correct"] for ours, (each, _) in zip(verdicts, cases, strict=True))
                print(f"{side.__name__:<21} {len(pairs) / seconds:>7.0f} answers/s, {agreed} of {len(pairs)} agree")
    for ours, base in ((whole_reward, bare), (guarded_comparison, bare), (guarded_comparison, unguarded_comparison)):
        change = statistics.median(times[ours]) / statistics.median(times[base]) - 1
        print(f"Median time of {ours.__name__} against {base.__name__}: {change:+.0%}")


if __name__ == "__main__":
    main()
