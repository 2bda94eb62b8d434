"""A rank's peak memory while a billion weights are loaded, resumed and exported: python benchmarks/loading.py

Four CPU ranks load a random model, save and export it, and then resume. The update is skipped, since its gradients
would take memory without being measured. It needs Linux, 16 GB of memory and 20 GB of disk.
The limit is a rank's share, of the weights and of Adam's moments, plus twice the largest layer or embedding. An export
has no moments. Peaks are resident memory, mapped files included, beyond what the rank held when the phase began.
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
from memory import process_status

RANKS = 4
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 19, "num_attention_heads": 32}


def _measure(arguments: list[str], results: Path) -> None:
    """Runs the real command in this rank, with a meter around each phase."""
    from rlhf.run import main
    from rlhf.storage.run_folder import RunFolder
    from rlhf.strategies.fsdp import FSDPStrategy
    from rlhf.train.checkpoints import Checkpoints
    from rlhf.train.update import Trainer
    from rlhf.types import UpdateResult

    peaks: dict[str, int] = {}

    def metered(phase: str, method: Any) -> Any:
        def call(*given: Any) -> Any:
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before, result = process_status("VmRSS"), method(*given)
            peaks[phase] = process_status("VmHWM") - before
            return result

        return call

    Trainer.update = lambda *_: UpdateResult(epochs=1)
    FSDPStrategy.train = metered("loading", FSDPStrategy.train)
    Checkpoints.load = metered("resuming", Checkpoints.load)
    RunFolder.save_model = metered("exporting", RunFolder.save_model)
    if status := main(arguments):
        sys.exit(status)
    (results / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(peaks))


def _save_random_model(folder: Path) -> tuple[int, int]:
    """Returns the number of its weights, and of those in its largest layer or embedding."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    (tokenizer := AutoTokenizer.from_pretrained(workloads.MODEL)).save_pretrained(folder)
    config = LlamaConfig(**SIZES, num_key_value_heads=4, vocab_size=len(tokenizer))
    (network := AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).save_pretrained(folder)
    parts = network.lm_head, network.model.layers[0]
    return network.num_parameters(), max(sum(weight.numel() for weight in part.parameters()) for part in parts)


def compare(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights, largest = _save_random_model(folder / "model")
        (folder / "data.jsonl").write_text(json.dumps({"prompt": "Hello", "completion": "Hi"}) + "\n")
        arguments = ["algorithm=sft", f"model.path={folder}/model", f"data.train={folder}/data.jsonl", "train.steps=1"]
        arguments += ["train.batch_size=1", "memory.check=false", f"output_dir={folder}/run", *overrides]
        peaks: list[dict[str, int]] = [{} for _ in range(RANKS)]
        for _ in ("starts", "resumes"):
            command = [sys.executable, __file__, "--inside", json.dumps([name, arguments])]
            done = subprocess.run(command, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}, capture_output=True)
            if done.returncode:
                sys.exit(done.stderr.decode())
            for rank, own in enumerate(peaks):
                found = json.loads((folder / f"rank-{rank}.json").read_text())
                own |= {phase: max(peak, own.get(phase, 0)) for phase, peak in found.items()}
    print(f"{weights / 1e9:.2f}B weights, which are {4 * weights / 1e9:.2f} GB in fp32.\n")
    print("| Peak in GB | First rank | Any other | Limit |\n|---|---|---|---|")
    for phase, copies in {"loading": 3, "resuming": 3, "exporting": 1}.items():
        first, *others = (own.get(phase, 0) / 1e9 for own in peaks)
        limit = 4 * (copies * weights / RANKS + 2 * largest) / 1e9
        print(f"| {phase.capitalize()} | {first:.2f} | {max(others):.2f} | {limit:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings for the runs")
    parser.add_argument("--inside", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        from rlhf.cluster.launch import start_ranks

        start_ranks(RANKS, partial(_measure, options.inside[1], Path(options.inside[0])))
    else:
        compare(options.overrides)


if __name__ == "__main__":
    main()
