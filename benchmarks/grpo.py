"""Times a GRPO step in rlhf and in TRL, each in a process of its own, on short and long prompts and responses."""

import argparse
import itertools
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

WARM_UP_STEPS = 1
USUAL = ["short", "short_bf16", "long_responses", "long_own"]


@dataclass(frozen=True)
class Result:
    steps: list[workloads.Step]
    peak_bytes: int

    def mean(self, name: str) -> float:
        return statistics.fmean(getattr(step, name) for step in self.steps)

    @property
    def tokens_a_second(self) -> float:
        """The rate of response tokens, since the sides' responses end at different lengths."""
        return self.mean("response_tokens") / self.mean("seconds")


def run_side(script: str, chats: list[workloads.Chat], steps: int, *extra: str) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        prompts, result = Path(scratch, "prompts.jsonl"), Path(scratch, "result.json")
        prompts.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
        command = [sys.executable, Path(__file__).with_name(script), prompts, result, str(steps), *extra]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        if done.returncode:
            sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
        written = json.loads(result.read_text())
    return Result([workloads.Step(**step) for step in written["steps"]], written["peak_bytes"])


def matmul_rate() -> float:
    """The best fp32 FLOP/s of large square products, by torch's default library or by the one that rlhf picks."""
    import torch

    from rlhf.kernels.matmul import product

    rates = []
    for size, multiply in itertools.product((1024, 2048, 3072) * 3, (torch.mm, product)):
        matrix = torch.randn(size, size)
        started = time.perf_counter()
        multiply(matrix, matrix)
        rates.append(2 * size**3 / (time.perf_counter() - started))
    return max(rates)


def least_flops(chats: list[workloads.Chat], response_tokens: float) -> float:
    """Of the weight matrices alone, for one pass to generate and three passes' worth to train.

    Each prompt counts once, and so does the start that all prompts share.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from rlhf.types import shared_length

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(workloads.MODEL))
    body = sum(module.weight.numel() for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompt_tokens = sum(map(len, prompts)) - (len(prompts) - 1) * shared_length(*prompts)
    return 4 * 2 * (body * (prompt_tokens + response_tokens) + model.lm_head.weight.numel() * response_tokens)


def measure(title: str, script: str, chats: list[workloads.Chat], steps: int, *extra: str) -> Result:
    rate = matmul_rate()
    whole = run_side(script, chats, WARM_UP_STEPS + steps, *extra)
    result, rate = Result(whole.steps[WARM_UP_STEPS:], whole.peak_bytes), max(rate, matmul_rate())
    seconds, rollout = result.mean("seconds"), result.mean("rollout_seconds")
    share = least_flops(chats, result.mean("response_tokens")) / rate / seconds
    each = " ".join(f"{step.seconds:.1f}" for step in whole.steps)
    print(
        f"  {title:<19} step {seconds:6.1f} s = rollout {rollout:5.1f} + update {seconds - rollout:5.1f}   "
        f"peak {result.peak_bytes / 1e9:.2f} GB   {share:4.0%} of {rate / 1e9:.0f} GFLOP/s   "
        f"{result.mean('response_tokens'):.0f} tokens   steps, with the warm-up: {each}",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=workloads.DATA_HELP)
    parser.add_argument("--steps", type=int, default=4, help="rlhf's timed steps, after one to warm up")
    parser.add_argument("--trl-steps", type=int, default=1, help="likewise")
    parser.add_argument("--workloads", nargs="+", choices=list(workloads.WORKLOADS), default=USUAL)
    parser.add_argument("--trl-micro-batch", nargs="*", type=int, help="sequences a pass")
    parser.add_argument("--rlhf", nargs="+", default=[], metavar="key=value", help="settings of our side")
    parser.add_argument("--hybrid", metavar="FOLDER", help="write a random hybrid model there, and train that")
    options = parser.parse_args()
    if options.hybrid:
        workloads.use_hybrid(options.hybrid)
    problems = workloads.problems(options.data)
    for name in options.workloads:
        print(f"{name}, on {os.cpu_count()} cores", flush=True)
        workload, chats = workloads.WORKLOADS[name], workloads.chats(problems, name)
        settings = {
            "train.batch_size": workload.prompts,
            "generator.max_new_tokens": workload.max_new_tokens,
            "strategy.precision": workload.precision,
        }
        overrides = [*(f"{key}={value}" for key, value in settings.items()), *options.rlhf]
        ours = measure("rlhf", "side_rlhf.py", chats, options.steps, *overrides)
        for size in workload.trl_micro_batches if options.trl_micro_batch is None else options.trl_micro_batch:
            theirs = measure(f"TRL, micro-batch {size}", "side_trl.py", chats, options.trl_steps, name, str(size))
            speed, memory = ours.tokens_a_second / theirs.tokens_a_second, ours.peak_bytes / theirs.peak_bytes
            print(f"    rlhf is {speed:.2f} times as fast, in {memory:.2f} of the memory.", flush=True)


if __name__ == "__main__":
    main()
