"""Times a GRPO step in rlhf and in TRL, each in a process of its own, on short and on long prompts."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import workloads

from rlhf.data.sources import DataSource
from rlhf.errors import UserError

# The fastest for TRL on two cores; --trl-micro-batch tries others.
TRL_MICRO_BATCHES = {"short": [2, 8], "long": [1]}
WARM_UP_STEPS = 1


@dataclass(frozen=True)
class Result:
    steps: list[workloads.Step]
    peak_bytes: int

    def mean(self, name: str) -> float:
        return statistics.fmean(getattr(step, name) for step in self.steps)


def run_side(script: str, prompts: Path, steps: int, *extra: str) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command = [
            sys.executable,
            Path(__file__).with_name(script),
            prompts,
            result,
            str(WARM_UP_STEPS + steps),
            *extra,
        ]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        if done.returncode:
            sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
        written = json.loads(result.read_text())
    return Result([workloads.Step(**step) for step in written["steps"][WARM_UP_STEPS:]], written["peak_bytes"])


def matmul_rate() -> float:
    """The best fp32 FLOP/s of large square products."""
    import torch

    rates = []
    for size in (1024, 2048, 3072) * 5:
        matrix = torch.randn(size, size)
        started = time.perf_counter()
        matrix @ matrix
        rates.append(2 * size**3 / (time.perf_counter() - started))
    return max(rates)


def least_flops(chats: list[list[dict[str, str]]], response_tokens: float) -> float:
    """Of the weight matrices alone, with each prompt once: one pass to generate, and three passes' worth to train."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(workloads.MODEL))
    body = sum(module.weight.numel() for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    prompt_tokens = sum(map(len, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]))
    return 4 * 2 * (body * (prompt_tokens + response_tokens) + model.lm_head.weight.numel() * response_tokens)


def show(title: str, result: Result, least_seconds: float) -> None:
    seconds, rollout = result.mean("seconds"), result.mean("rollout_seconds")
    each = " ".join(f"{step.seconds:.1f}" for step in result.steps)
    print(
        f"  {title:<19} step {seconds:6.1f} s = rollout {rollout:5.1f} + update {seconds - rollout:5.1f}   "
        f"peak {result.peak_bytes / 1e9:.2f} GB   {least_seconds / seconds:4.0%} of the matmul rate   "
        f"{result.mean('response_tokens'):.0f} tokens   steps: {each}",
        flush=True,
    )


def compare(chats: list[list[dict[str, str]]], micro_batches: list[int], steps: int, rate: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        prompts = Path(scratch, "prompts.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
        ours, theirs = run_side("side_rlhf.py", prompts, steps), []
        show("rlhf", ours, least_flops(chats, ours.mean("response_tokens")) / rate)
        for size in micro_batches:
            theirs.append(run_side("side_trl.py", prompts, steps, str(size)))
            show(f"TRL, micro-batch {size}", theirs[-1], least_flops(chats, theirs[-1].mean("response_tokens")) / rate)
    best = min(theirs, key=lambda result: result.mean("seconds"))
    speed, memory = best.mean("seconds") / ours.mean("seconds"), ours.peak_bytes / best.peak_bytes
    print(f"  rlhf is {speed:.2f} times as fast as TRL's fastest, in {memory:.2f} of its memory.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="GSM8K's training set as JSONL (default: openai/gsm8k from the Hub)")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--workloads", nargs="+", choices=list(TRL_MICRO_BATCHES), default=list(TRL_MICRO_BATCHES))
    parser.add_argument("--trl-micro-batch", nargs="+", type=int, help="sequences a pass; the fastest is compared")
    options = parser.parse_args()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    source = DataSource("--data", options.data or "openai/gsm8k", None if options.data else "main", None, "train")
    try:
        problems = [row.values for row in source.rows() if not row.fault]
    except UserError as error:
        sys.exit(str(error))
    rate = matmul_rate()
    print(f"{os.cpu_count()} cores, {rate / 1e9:.0f} GFLOP/s at best")
    for workload in options.workloads:
        print(f"{workload} prompts", flush=True)
        micro_batches = options.trl_micro_batch or TRL_MICRO_BATCHES[workload]
        compare(workloads.chats(problems, workload), micro_batches, options.steps, rate)


if __name__ == "__main__":
    main()
