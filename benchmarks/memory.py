"""A rank's memory during the update, on two CPU ranks and on one process: python benchmarks/memory.py

Needs Linux and glibc. Large blocks go back to the system as they are freed, so resident memory follows the tensors.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import workloads

_TWO_RANKS = {
    "weights": ["strategy=ddp", "strategy=fsdp", *(f"strategy=deepspeed strategy.stage={n}" for n in (1, 2, 3))],
    "activations": [
        "strategy=fsdp strategy.context_parallel=2",
        "strategy=deepspeed strategy.stage=3 strategy.context_parallel=2",
    ],
}
_PROMPT_WORDS = {"weights": 8, "activations": 2048}
_COLUMNS = {
    "idle": "Between updates",
    "after backward": "State",
    "activations": "Activations",
    "peak": "Peak",
}


def process_status(name: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(name))
    return 1024 * int(line.split()[1])


def _held() -> int:
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return process_status("RssAnon")


def _measure(arguments: list[str], results: Path) -> None:
    """Runs the real command in this rank, and keeps the figures of its last update."""
    from rlhf.models.pretrained import Pretrained
    from rlhf.run import main
    from rlhf.train.update import Trainer

    if "strategy=deepspeed" in arguments:
        import deepspeed  # noqa: F401  Libraries don't count.

    found: dict[str, int] = {}
    update = Trainer.update

    def at_first_load(load: Any) -> Any:
        def noted(*given: Any, **options: Any) -> Any:
            found.setdefault("start", _held())
            return load(*given, **options)

        return noted

    def measured(trainer: Trainer, *given: Any) -> Any:
        policy: Any = trainer.learner
        before, start = _held(), found["start"]

        def backward(loss: Any, is_last: bool) -> None:
            found["activations"] = _held() - before
            type(policy).backward(policy, loss, is_last)
            found["after backward"] = _held() - start

        policy.backward = backward
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        result = update(trainer, *given)
        found.update(idle=before - start, peak=process_status("VmHWM") - process_status("RssFile") - start)
        return result

    Pretrained.load_network, Pretrained.meta_network = map(
        at_first_load, (Pretrained.load_network, Pretrained.meta_network)
    )
    Trainer.update = measured
    if status := main(arguments):
        sys.exit(status)
    (results / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(found))


def _run(workload: str, layout: list[str], processes: int) -> dict[str, int]:
    """The largest figures of any rank. Each rank makes one pass an update."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prompts = 1 if workload == "activations" else 2
        (folder / "data.jsonl").write_text((json.dumps({"prompt": " word" * _PROMPT_WORDS[workload]}) + "\n") * prompts)
        settings = {
            "model.path": workloads.MODEL,
            "data.train": folder / "data.jsonl",
            "reward": "function",
            "reward.function.path": "workloads:random_reward",
            "algorithm.group_size": 4,
            "generator.max_new_tokens": 8,
            "train.steps": 2,
            "train.micro_batch_tokens": 4096,
            "output_dir": folder / "run",
        }
        arguments = [*(f"{key}={value}" for key, value in settings.items()), *layout]
        command = [sys.executable, __file__, "--inside", json.dumps([processes, name, arguments])]
        done = subprocess.run(command, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}, capture_output=True)
        if done.returncode:
            sys.exit(done.stderr.decode())
        ranks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    return {name: max(rank[name] for rank in ranks) for name in _COLUMNS}


def compare(workload: str, overrides: list[str]) -> None:
    print(f"\n| {workload}: GB a rank | {' | '.join(_COLUMNS.values())} |\n|{'---|' * (1 + len(_COLUMNS))}")
    alone = _run(workload, overrides, processes=1)
    print(f"| one process | {' | '.join(f'{size / 1e9:.2f}' for size in alone.values())} |", flush=True)
    for layout in _TWO_RANKS[workload]:
        found = _run(workload, [*layout.split(), *overrides], processes=2)
        cells = (f"{size / 1e9:.2f} ({size / alone[name]:.2f})" for name, size in found.items())
        print(f"| `{layout}` | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings for every run")
    parser.add_argument("--workload", choices=list(_TWO_RANKS), action="append")
    parser.add_argument("--inside", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        from rlhf.cluster.launch import start_ranks

        processes, folder, arguments = options.inside
        work = partial(_measure, arguments, Path(folder))
        start_ranks(processes, work) if processes > 1 else work()
    else:
        for workload in options.workload or _TWO_RANKS:
            compare(workload, options.overrides)


if __name__ == "__main__":
    main()
