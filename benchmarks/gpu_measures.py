"""The shapes, the workload and the stopwatch of gpu.py."""

import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import Qwen2Config

from rlhf.kernels.backends import REFERENCE, why_unavailable
from rlhf.types import Branch, Group

GPU, BF16 = torch.device("cuda", 0), torch.bfloat16
PROMPT_TOKENS = RESPONSE_TOKENS = 512
RESPONSES = 8

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# Of the 7B model's 28 layers, as many as leave the plain side room on 80 GB.
_SHAPES = {"0.5B": (896, 4864, 24, 14, 2), "1.5B": (1536, 8960, 28, 12, 2), "7B": (3584, 18944, 6, 28, 4)}


def config(shape: str) -> Qwen2Config:
    is_large = shape == "7B"
    sizes = dict(zip(_SIZES, _SHAPES[shape], strict=True))
    return Qwen2Config(vocab_size=152064 if is_large else 151936, tie_word_embeddings=not is_large, **sizes)


def groups(count: int) -> list[Group]:
    draw = random.Random(0)

    def ids(length: int) -> list[int]:
        return draw.choices(range(150_000), k=length)

    return [Group(ids(PROMPT_TOKENS), [Branch(ids(RESPONSE_TOKENS)) for _ in range(RESPONSES)]) for _ in range(count)]


def attention_flops(sizes: Qwen2Config, prompts: int) -> float:
    """One layer's, forward and backward, over the pairs of tokens that see each other. Each prompt counts once."""
    pairs = PROMPT_TOKENS**2 / 2 + RESPONSES * RESPONSE_TOKENS * (PROMPT_TOKENS + RESPONSE_TOKENS / 2)
    return 12 * prompts * pairs * sizes.hidden_size


def installed(*backends: str) -> list[str]:
    return [backend for backend in (REFERENCE, *backends) if why_unavailable(backend, GPU, BF16) is None]


def peak_rate(tflops: float | None) -> float:
    """In FLOP/s. For a GPU that isn't listed, it is the rate of a large product."""
    square = torch.randn(8192, 8192, device=GPU, dtype=BF16)
    product = 10 * 2 * 8192**3 / measure(lambda: [square @ square for _ in range(10)]).seconds
    tflops = tflops or next((rate for name, rate in _PEAKS.items() if name in torch.cuda.get_device_name()), None)
    peak = product if tflops is None else tflops * 1e12
    print(f"A large bf16 product runs at {product / 1e12:.0f} TFLOP/s. Shares of peak are of {peak / 1e12:.0f}.")
    return peak


@dataclass(frozen=True)
class Measure:
    """The median time, the range over the median, and the most memory held, in all and beyond that at the start."""

    seconds: float
    spread: float
    peak_gb: float
    added_gb: float

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:8.1f} ms ±{self.spread / 2:3.0%}"


_OUT_OF_MEMORY = Measure(*[float("nan")] * 4)


def measure(work: Callable[[], object], repeats: int = 3) -> Measure:
    """After one call to warm up. What doesn't fit in memory gets NaN."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held, times = torch.cuda.memory_allocated(), []
    try:
        for _ in range(repeats + 1):
            torch.cuda.synchronize()
            start = time.perf_counter()
            work()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    except torch.OutOfMemoryError:
        return _OUT_OF_MEMORY
    median, peak = statistics.median(times[1:]), torch.cuda.max_memory_allocated()
    return Measure(median, (max(times[1:]) - min(times[1:])) / median, peak / 1e9, (peak - held) / 1e9)
