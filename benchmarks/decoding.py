"""Shows what a decoding step on a CPU spends beyond its matrix products: with torch's kernels, and with those in C."""

import statistics
import time
from collections.abc import Callable

import torch
from workloads import GROUP_SIZE, MODEL

from rlhf.config.command_line import plan
from rlhf.config.validation import validate
from rlhf.generators.base import EnginePlan
from rlhf.generators.prepacked import prepacked_weights
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from rlhf.train.runtime import retain_freed_memory
from rlhf.types import Request

ROWS = (1, 8, 32)
PROMPT_TOKENS = 100
STEPS = 40
WITHOUT_C = ["model.kernels.layers=cpu", "model.kernels.decoding=torch"]


def median_milliseconds(step: Callable[[], object]) -> float:
    seconds = []
    for _ in range(STEPS):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds)


def whole_steps(dtype: torch.dtype, overrides: list[str]) -> list[float]:
    job, results = validate(*plan([f"model.path={MODEL}", "generator=hf", *overrides])), []
    engine = job.generator.build_engine(EnginePlan(0, dtype, False, 1, None, ""), Pretrained(job.model), [])
    for rows in ROWS:
        groups = [list(range(first, min(rows, first + GROUP_SIZE))) for first in range(0, rows, GROUP_SIZE)]
        prompts = [list(range(100 + n, 100 + n + PROMPT_TOKENS)) for n in range(len(groups))]
        engine.submit([Request(*each, max_tokens=STEPS + 1) for each in zip(prompts, groups, strict=True)])
        results.append(median_milliseconds(lambda: engine.step(bool)))
        assert not engine.is_busy
        engine.clear_cache()
    return results


@torch.no_grad()
def products_alone(dtype: torch.dtype) -> list[float]:
    job = validate(*plan([f"model.path={MODEL}", "generator=hf"]))
    model = LanguageModelSpec(Pretrained(job.model)).load(torch.device("cpu"), dtype)
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]

    def of(rows: int) -> float:
        inputs = {each.in_features: torch.randn(rows, each.in_features, dtype=dtype) for each in linears}
        return median_milliseconds(lambda: [each.forward(inputs[each.in_features]) for each in linears])

    with prepacked_weights(model):
        return list(map(of, ROWS))


def main() -> None:
    with retain_freed_memory(torch.device("cpu")):
        for dtype in (torch.float32, torch.bfloat16):
            table = zip(ROWS, whole_steps(dtype, WITHOUT_C), whole_steps(dtype, []), products_alone(dtype), strict=True)
            for rows, in_torch, in_c, products in table:
                print(f"{dtype} {rows:2} rows, ms a step: torch {in_torch:.1f}, C {in_c:.1f}, products {products:.1f}")


if __name__ == "__main__":
    main()
