"""Each installed backend's values and gradients in bf16, against plain fp32 versions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from gpu_measures import BF16, GPU, config, installed
from torch import Tensor
from transformers import Qwen2ForCausalLM

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.backends import Kernels
from rlhf.kernels.decoding import shared_prompt_attention
from rlhf.kernels.head import IDENTITY, LogitTransform
from rlhf.kernels.kv_cache import CacheLength, LayerCache, RowLayout
from rlhf.kernels.logprobs import fused_logprobs
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.packing import pack
from rlhf.models.probe import choose_paths, probe_groups
from rlhf.types import Branch, Group

TOLERANCE = 2e-2  # of the norm; bf16 rounds to 4e-3
TEMPERATURE = 0.7

Case = tuple[str, Sequence[Tensor], Sequence[Tensor]]


def check_all() -> bool:
    print(f"\nGreatest relative error of any value or gradient (at most {TOLERANCE})")
    torch.manual_seed(0)
    verdicts = []
    for cases in (_head, _large_head, _attention, _decoding, _model):
        for name, found, expected in cases():
            errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected, strict=True)]
            verdicts.append(bool(torch.stack(errors).max() <= TOLERANCE))
            print(f"  {name:<70} {torch.stack(errors).max():.1e} {'ok' if verdicts[-1] else 'WRONG'}", flush=True)
    return all(verdicts)


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    """fp32 values that bf16 holds exactly."""
    return (torch.randn(shape, device=GPU) * scale).to(BF16).float().requires_grad_()


def _with_gradients(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], bf16: bool) -> list[Tensor]:
    with torch.autocast("cuda", BF16, bf16, cache_enabled=False):
        outputs = [output.float() for output in function()]
    draw = torch.Generator(GPU).manual_seed(1)
    loss = sum((output * torch.randn(output.shape, device=GPU, generator=draw)).sum() for output in outputs)
    return [*(output.detach() for output in outputs), *torch.autograd.grad(loss, inputs)]


def _plain_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, weight, bias) * transform.scale
    if transform.softcap:
        logits = transform.softcap * torch.tanh(logits / transform.softcap)
    logprobs = (logits / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _head() -> Iterator[Case]:
    for width, vocabulary, transform in [(896, 151936, IDENTITY), (200, 50257, LogitTransform(0.5, softcap=3.0))]:
        bias = _random(vocabulary) if transform.softcap else None
        inputs = (_random(1001, width), _random(vocabulary, width, scale=2 / width**0.5), bias)
        targets, weights = torch.randint(vocabulary, (1001,), device=GPU), [each for each in inputs if each is not None]
        expected = _with_gradients(partial(_plain_head, *inputs, targets, transform), weights, bf16=False)
        for backend in installed("triton", "liger"):
            ours = partial(fused_logprobs, temperature=TEMPERATURE, transform=transform, backend=backend)
            name = f"head={backend}" + (", with a bias, a scale and a soft cap" if transform.softcap else "")
            yield name, _with_gradients(partial(ours, *inputs, targets), weights, bf16=True), expected


def _large_head() -> Iterator[Case]:
    """More logits than 32 bits count, as one slice. The last tokens are compared."""
    hidden, weight = _random(32768, 64), _random(151936, 64, scale=0.25)
    targets = torch.randint(len(weight), (len(hidden),), device=GPU)
    expected = _with_gradients(
        lambda: _plain_head(hidden[-500:], weight, None, targets[-500:], IDENTITY), [hidden, weight], bf16=False
    )
    whole = {"temperature": TEMPERATURE, "slice_elements": len(hidden) * len(weight), "backend": "triton"}
    if "triton" in installed("triton") and torch.cuda.mem_get_info()[1] > 14e9:
        found = _with_gradients(
            lambda: [each[-500:] for each in fused_logprobs(hidden, weight, None, targets, **whole)],
            [hidden, weight],
            bf16=True,
        )
        yield "head=triton, 32,768 tokens by 151,936 in one slice", found, expected


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, distance: Tensor, options: AttentionOptions) -> Tensor:
    """`distance` is how far each key is behind each query, and negative where it is out of sight."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    hidden = (distance < 0) | (distance >= (options.window or torch.inf))
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)


_VARIANTS = {"": {}, ", with a window": {"window": 100}, ", with a soft cap": {"softcap": 2.0}}


def _attention() -> Iterator[Case]:
    shapes = [(300, [2, 150, 77]), (1, [260]), (41, [129, 5])]
    batch = pack([Group([0] * prompt, [Branch([0] * n) for n in lengths]) for prompt, lengths in shapes], GPU)
    owners = [(g, b) for g, (p, ns) in enumerate(shapes) for b, n in enumerate([p + 1, *ns]) for _ in range(n - 1)]
    group, branch = torch.tensor(owners, device=GPU).T
    in_sight = (group[:, None] == group) & ((branch == 0) | (branch[:, None] == branch))
    distance = torch.where(in_sight, batch.position_ids[:, None] - batch.position_ids, -1)
    states = [_random(len(owners), heads, 128) for heads in (12, 2, 2)]

    def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        return _with_gradients(lambda: [attend(*(each.to(dtype) for each in states))], states, bf16=False)

    for variant, changes in _VARIANTS.items():
        options = AttentionOptions(0.1, **changes)
        expected = results(partial(_plain_attention, distance=distance, options=options), torch.float32)
        for backend in installed("flash_attn", *([] if options.softcap else ["varlen"])):
            found = results(partial(batch.attend, options=replace(options, backend=backend)), BF16)
            yield f"attention={backend}{variant}", found, expected


@torch.no_grad()
def _decoding() -> Iterator[Case]:
    lengths, steps = [300, 1, 41], 140
    prompts = [(_random(length, 2, 128), _random(length, 2, 128)) for length in lengths]
    layout = RowLayout.of(lengths, [0, 0, 1, 2, 2, 2], GPU)
    drawn = [_random(steps, 6, heads, 128) for heads in (12, 2, 2)]
    for variant, changes in _VARIANTS.items():
        options, rows = AttentionOptions(0.1, **changes), []
        for row, prompt in enumerate(layout.prompt.tolist()):
            key, value = (torch.cat([old, new[:, row]]) for old, new in zip(prompts[prompt], drawn[1:], strict=True))
            places = torch.arange(len(key), device=GPU)
            rows.append(_plain_attention(drawn[0][:, row], key, value, places[-steps:, None] - places, options))
        for backend in installed("triton"):
            cache = LayerCache.of([(key.to(BF16), value.to(BF16)) for key, value in prompts], 6, steps)
            found = [
                shared_prompt_attention(
                    *(states[step].to(BF16) for states in drawn),
                    *(
                        cache,
                        layout,
                        CacheLength(torch.full((6,), step, device=GPU), step, is_even=True),
                        replace(options, backend=backend),
                    ),
                )
                for step in range(steps)
            ]
            yield f"decoding={backend}{variant}", [torch.stack(found)], [torch.stack(rows, 1)]


def _model() -> Iterator[Case]:
    sizes = config("0.5B")
    sizes.num_hidden_layers, sizes.layer_types = 2, sizes.layer_types[:2]
    with GPU:
        network = Qwen2ForCausalLM(sizes).eval()
    batch = pack(probe_groups(network, [(300, [2, 150, 77]), (41, [129, 5])]), GPU)

    def results(paths: FastPaths, dtype: torch.dtype) -> list[Tensor]:
        model = LanguageModel(network, paths, dtype).set_recomputation(True)
        logprobs, entropy, *gradients = _with_gradients(
            lambda: model(batch, 0.7)[:2], [*model.parameters()], bf16=False
        )
        return [logprobs, entropy, *(torch.cat([g.flatten() for g in gradients if g.ndim == n]) for n in (1, 2))]

    expected = results(FastPaths(packed_attention=False, fused_head=None), torch.float32)
    paths = choose_paths(network)
    for layers in installed("liger"):
        kernels = Kernels(installed("triton")[-1], installed("varlen", "flash_attn")[-1], layers)
        name = f"two layers, head={kernels.head} attention={kernels.attention} layers={layers}"
        yield name, results(replace(paths, kernels=kernels), BF16), expected
