"""Times the head and attention alone, forward and backward."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from gpu_measures import (
    BF16,
    GPU,
    PROMPT_TOKENS,
    RESPONSE_TOKENS,
    RESPONSES,
    attention_flops,
    config,
    groups,
    installed,
    measure,
)
from torch import Tensor

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.logprobs import fused_logprobs
from rlhf.models.packing import pack

HEAD_TOKENS = 16384
ATTENTION_PROMPTS = 4


def plain_logprobs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Entropy is only logged, so it keeps nothing for a backward pass."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    with torch.no_grad():
        entropy = -logprobs.exp().mul_(logprobs).sum(-1)
    return logprobs.gather(-1, targets[..., None])[..., 0], entropy


def _plain_head(hidden: Tensor, weight: Tensor, bias: None, targets: Tensor) -> tuple[Tensor, Tensor]:
    return plain_logprobs(F.linear(hidden, weight, bias), targets)


def _head_pass(head: Callable[..., tuple[Tensor, Tensor]], hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    with torch.autocast("cuda", BF16, cache_enabled=False):
        logprobs, _ = head(hidden, weight, None, targets)
    torch.autograd.grad(logprobs.sum(), [hidden, weight])


def time_head(shapes: list[str], peak: float) -> None:
    print(f"\nLog-probs and entropy of {HEAD_TOKENS} tokens. Memory is what is added, with the weight's fp32 gradient.")
    heads = {"plain": _plain_head} | {b: partial(fused_logprobs, backend=b) for b in installed("triton", "liger")}
    for shape in shapes:
        sizes = config(shape)
        hidden = torch.randn(HEAD_TOKENS, sizes.hidden_size, device=GPU, dtype=BF16, requires_grad=True)
        weight = torch.randn(sizes.vocab_size, sizes.hidden_size, device=GPU).mul_(0.02).requires_grad_()
        targets = torch.randint(sizes.vocab_size, (HEAD_TOKENS,), device=GPU)
        results = {name: measure(partial(_head_pass, head, hidden, weight, targets), 5) for name, head in heads.items()}
        for name, result in results.items():
            print(
                f"  {shape:<5} {name:<11} {result} {HEAD_TOKENS / result.seconds:9.0f} tokens/s "
                f"{result.added_gb:6.2f} GB {6 * HEAD_TOKENS * weight.numel() / result.seconds / peak:4.0%} of peak, "
                f"{results['plain'].seconds / result.seconds:.2f}x plain's speed in "
                f"{result.added_gb / results['plain'].added_gb:.3f} of its memory",
                flush=True,
            )


def _attention_pass(attend: Callable[..., Tensor], states: list[Tensor]) -> None:
    attended = attend(*states)
    torch.autograd.grad(attended, states, attended.detach())


def time_attention(shapes: list[str], peak: float) -> None:
    print(f"\nOne layer's attention over {ATTENTION_PROMPTS} prompts and their responses")
    batch = pack(groups(ATTENTION_PROMPTS), GPU)
    padded = (ATTENTION_PROMPTS * RESPONSES, PROMPT_TOKENS + RESPONSE_TOKENS)

    def plain(*states: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*(s.transpose(1, 2) for s in states), is_causal=True, enable_gqa=True)

    for shape in shapes:
        sizes = config(shape)
        width = sizes.hidden_size // sizes.num_attention_heads
        sides = {"plain": (plain, padded)} | {
            backend: (partial(batch.attend, options=AttentionOptions(0.1, backend=backend)), batch.input_ids.shape)
            for backend in installed("varlen", "flash_attn")
        }
        for name, (attend, tokens) in sides.items():
            states = [
                torch.randn(*tokens, heads, width, device=GPU, dtype=BF16, requires_grad=True)
                for heads in (sizes.num_attention_heads, sizes.num_key_value_heads, sizes.num_key_value_heads)
            ]
            result = measure(partial(_attention_pass, attend, states), 9)
            share = attention_flops(sizes, ATTENTION_PROMPTS) / result.seconds / peak
            print(f"  {shape:<5} {name:<11} {result} {result.added_gb:6.2f} GB {share:4.0%} of peak", flush=True)
