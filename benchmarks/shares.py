"""A rank's memory and traffic in a large step, on 1, 2 and 4 ranks: python benchmarks/shares.py

The step is a real one of GRPO, with 4,096 responses of 2,048 tokens, in which the generator and the model answer at
once. It needs Linux. Memory is how far the resident size rises during the step. Traffic is what the kernel counts as
written by the rank, and a step writes nothing else but a line of metrics.
"""

import argparse
import json
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import instant

from rlhf.cluster.launch import start_ranks
from rlhf.run import main as run
from rlhf.train.loop import TrainingLoop

RESPONSES, TOKENS = 4096, 2048


def _number(file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[1])


def _measure(settings: list[str], is_uneven: bool, results: Path) -> None:
    """Runs the real command in this rank, and writes the figures of its step."""
    instant.answer_at_once(lambda draw: draw.randint(1, 2 * TOKENS - 1) if is_uneven else TOKENS)

    def measured(loop, step=TrainingLoop._step):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        resident, written, started = _number("status", "VmRSS"), _number("io", "wchar"), time.process_time()
        step(loop)
        figures = [
            (_number("status", "VmHWM") - resident) * 1024 / 1e6,
            (_number("io", "wchar") - written) / 1e6,
            time.process_time() - started,
        ]
        (results / f"rank-{loop.ranks.index}.json").write_text(json.dumps(figures))

    TrainingLoop._step = measured
    assert run([*settings, f"output_dir={results}/run"]) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uneven", action="store_true", help="draw lengths from 1 to 4,095, so that groups must move")
    is_uneven = parser.parse_args().uneven
    lines = ["| Ranks | MB of memory | MB sent | Processor seconds |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as name:
        settings = instant.write_inputs(Path(name), RESPONSES)
        settings += [f"generator.max_new_tokens={2 * TOKENS}", "train.steps=1", "train.sample_groups=0"]
        settings += ["strategy=ddp", "memory.check=false"]
        for ranks in (1, 2, 4):
            (results := Path(name, str(ranks))).mkdir()
            start_ranks(ranks, partial(_measure, settings, is_uneven, results))
            by_rank = [json.loads(path.read_text()) for path in results.glob("rank-*.json")]
            lines.append(f"| {ranks} | " + " | ".join(f"{max(each):.1f}" for each in zip(*by_rank, strict=True)) + " |")
    print("\n".join(["The most of any rank:", *lines]))


if __name__ == "__main__":
    main()
