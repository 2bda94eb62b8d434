"""Times the rollout of the GRPO benchmark in rlhf's own generator, in `transformers.generate` and in vLLM.

Each has a process of its own, in fp32, and draws every response to its full length. vLLM is left no network.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import workloads
from workloads import GROUP_SIZE, MAX_NEW_TOKENS, MODEL

Prompts = list[list[int]]

_ISOLATED = Path(__file__).parents[1] / "tests/support/isolated"
_FOR_VLLM = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "HF_HUB_OFFLINE": "1"}


def timed(rollout: Callable[[], int], repeats: int) -> list[float]:
    """`rollout` returns the number of tokens that it drew. The first call warms up."""
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        tokens = rollout()
        seconds.append(time.perf_counter() - started)
        assert tokens == workloads.PROMPTS * GROUP_SIZE * MAX_NEW_TOKENS, tokens
    return seconds[1:]


def in_rlhf(prompts: Prompts, repeats: int) -> list[float]:
    """Whole runs of `algorithm=generate` would load the model each time, so this calls their generator."""
    import torch

    from rlhf.config.command_line import plan
    from rlhf.config.validation import validate
    from rlhf.generators.base import EnginePlan
    from rlhf.models.pretrained import Pretrained
    from rlhf.train.runtime import retain_freed_memory
    from rlhf.types import Request

    job = validate(*plan([f"model.path={MODEL}", "generator=hf", f"generator.max_new_tokens={MAX_NEW_TOKENS}"]))
    requests = [Request(ids, list(range(n * GROUP_SIZE, (n + 1) * GROUP_SIZE))) for n, ids in enumerate(prompts)]
    with retain_freed_memory(torch.device("cpu")):
        engine = job.generator.build_engine(EnginePlan(0, torch.float32, False, 1, None, ""), Pretrained(job.model), [])

        def rollout() -> int:
            engine.submit(requests)
            ended = []
            while engine.is_busy:
                ended += engine.step(bool)
            engine.clear_cache()
            return sum(len(completion.token_ids) for _, group in ended for completion in group)

        return timed(rollout, repeats)


def in_transformers(prompts: Prompts, repeats: int) -> list[float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.generation_config.eos_token_id = None
    inputs = AutoTokenizer.from_pretrained(MODEL, padding_side="left").pad({"input_ids": prompts}, return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP_SIZE, "max_new_tokens": MAX_NEW_TOKENS}
    return timed(lambda: model.generate(**inputs, **sampling)[:, inputs["input_ids"].shape[1] :].numel(), repeats)


def in_vllm(prompts: Prompts, repeats: int, is_eager: bool = True) -> list[float]:
    from vllm import LLM, SamplingParams

    llm = LLM(MODEL, dtype="float32", enforce_eager=is_eager, enable_prefix_caching=True, max_model_len=1024)
    sampling = SamplingParams(n=GROUP_SIZE, max_tokens=MAX_NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)

    def rollout() -> int:
        llm.reset_prefix_cache()  # as after every update
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return sum(len(drawn.token_ids) for output in outputs for drawn in output.outputs)

    return timed(rollout, repeats)


SIDES = {"rlhf": in_rlhf, "transformers": in_transformers, "vllm": in_vllm}
SIDES["vllm-compiled"] = partial(in_vllm, is_eager=False)


def run_side(side: str, prompts: Prompts, repeats: int) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command = [sys.executable, __file__, "--inside", json.dumps([side, prompts, repeats, str(result)])]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        if side.startswith("vllm"):  # bound, it would keep a core for its front end
            command, environment = [_ISOLATED, *command], environment | _FOR_VLLM
            environment["OMP_NUM_THREADS"] = str(os.cpu_count())
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=workloads.DATA_HELP)
    parser.add_argument("--repeats", type=int, default=3, help="timed rollouts, after one to warm up")
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--workloads", nargs="+", choices=["short", "long"], default=["short", "long"])
    parser.add_argument("--inside", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        side, prompts, repeats, result = options.inside
        Path(result).write_text(json.dumps(SIDES[side](prompts, repeats)))
        return
    from transformers import AutoTokenizer

    problems, tokenizer = workloads.problems(options.data), AutoTokenizer.from_pretrained(MODEL)
    for workload in options.workloads:
        prompts = tokenizer.apply_chat_template(workloads.chats(problems, workload), add_generation_prompt=True)
        medians = []
        for side in options.sides:
            seconds = run_side(side, prompts["input_ids"], options.repeats)
            medians.append(statistics.median(seconds))
            each = " ".join(f"{each:.1f}" for each in seconds)
            print(f"{workload} {side:<13} {medians[-1]:5.1f} s ({each})   {medians[-1] / medians[0]:.2f}", flush=True)


if __name__ == "__main__":
    main()
