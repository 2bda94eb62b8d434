"""Times a whole GRPO update and a rollout, beside padded transformers on the same weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from gpu_kernels import plain_logprobs
from gpu_measures import (
    BF16,
    GPU,
    PROMPT_TOKENS,
    RESPONSE_TOKENS,
    RESPONSES,
    Measure,
    attention_flops,
    config,
    groups,
    measure,
)
from transformers import Qwen2ForCausalLM

from rlhf.generators.decode_loop import DecodeBatch
from rlhf.generators.decoders import Prefix, Row, SharedPromptDecoder
from rlhf.generators.prepacked import prepacked_weights
from rlhf.kernels.backends import PREFERRED, REFERENCE
from rlhf.models.kernel_choice import choose_kernels, kernel_candidates
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.micro_batches import GPU_PASS_TOKENS
from rlhf.models.packing import micro_batches, pack, row_length
from rlhf.models.probe import choose_paths
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.types import Group, Request, branches_of

UPDATE_PROMPTS = 12
ROLLOUT_PROMPTS, ROLLOUT_TOKENS = 16, 256


def _network(shape: str) -> Qwen2ForCausalLM:
    torch.manual_seed(0)
    with GPU:
        return Qwen2ForCausalLM(config(shape)).eval()


def _probed(network: Qwen2ForCausalLM) -> FastPaths:
    """As a run chooses them at its start."""
    paths = choose_paths(network)
    candidates = kernel_candidates(dict.fromkeys(PREFERRED, "auto"), GPU, BF16)
    return replace(paths, kernels=choose_kernels(network, paths, candidates, GPU, BF16))


def _annotated(count: int) -> list[Group]:
    work = groups(count)
    for number, branch in enumerate(branches_of(work)):
        branch.per_token["advantages"] = torch.full((RESPONSE_TOKENS,), (-1.0) ** number)
        branch.per_token["sampler_logprobs"] = torch.zeros(RESPONSE_TOKENS)
    return work


def _plain_gradient(network: Qwen2ForCausalLM, work: list[Group]) -> None:
    """A group a pass. No row is shorter than another, so there is neither padding nor a mask to slow it."""
    for group in work:
        ids = torch.tensor([group.sequence(branch) for branch in group.branches]).to(GPU, non_blocking=True)
        advantages = torch.stack([b.per_token["advantages"] for b in group.branches]).to(GPU, non_blocking=True)
        with torch.autocast("cuda", BF16, cache_enabled=False):
            logits = network(input_ids=ids[:, :-1], logits_to_keep=RESPONSE_TOKENS, use_cache=False).logits
        logprobs, _ = plain_logprobs(logits, ids[:, PROMPT_TOKENS:])
        del logits
        ratio = (logprobs - logprobs.detach()).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        (-gain.mean() / len(work)).backward()


def _our_gradient(model: LanguageModel, work: list[Group], pass_tokens: int) -> None:
    objective = PolicyGradient(temperature=1.0, on_policy=True)
    for row in micro_batches(work, pass_tokens):
        (objective(model, pack(row, GPU))["loss"].value / (len(work) * RESPONSES * RESPONSE_TOKENS)).backward()


def _update(add_gradient: Callable[[], None], adam: torch.optim.AdamW) -> None:
    try:
        add_gradient()
        torch.nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 1.0, error_if_nonfinite=True)
        adam.step()
    finally:
        adam.zero_grad()


def time_update(shapes: list[str], peak: float) -> None:
    print(
        f"\nA GRPO update on {UPDATE_PROMPTS} prompts of {PROMPT_TOKENS} tokens with {RESPONSES} responses of "
        f"{RESPONSE_TOKENS}. Tokens are the responses'. FLOPs count each prompt once, and nothing recomputed."
    )
    for shape in shapes:
        _time_update(shape, peak)


def _time_update(shape: str, peak: float) -> None:
    network, work = _network(shape), _annotated(UPDATE_PROMPTS)
    tokens = UPDATE_PROMPTS * RESPONSES * RESPONSE_TOKENS
    body = sum(weight.numel() for weight in network.model.layers.parameters() if weight.ndim == 2)
    flops = 6 * body * row_length(work) + 6 * network.lm_head.weight.numel() * tokens
    flops += len(network.model.layers) * attention_flops(network.config, UPDATE_PROMPTS)
    adam = torch.optim.AdamW(network.parameters(), lr=1e-6, fused=True)

    def report(name: str, is_recomputed: bool, result: Measure) -> None:
        print(
            f"  {shape:<5} {name:<62} {'checkpointed' if is_recomputed else '':<12} {result} "
            f"{tokens / result.seconds:7.0f} tokens/s {result.peak_gb:5.1f} GB "
            f"{flops / result.seconds / peak:6.1%} of peak, {plain[is_recomputed].seconds / result.seconds:.2f}x plain",
            flush=True,
        )

    plain = {}
    for is_recomputed in (False, True):
        LanguageModel(network, FastPaths(packed_attention=False, fused_head=None)).set_recomputation(is_recomputed)
        plain[is_recomputed] = measure(partial(_update, partial(_plain_gradient, network, work), adam), 2)
        report("plain", is_recomputed, plain[is_recomputed])
    LanguageModel(network, FastPaths(packed_attention=False, fused_head=None)).set_recomputation(False)
    paths = _probed(network)
    trials = [(replace(paths.kernels, layers=REFERENCE), False, GPU_PASS_TOKENS)]
    trials += [(paths.kernels, each, GPU_PASS_TOKENS * times) for times in (1, 2) for each in (False, True)]
    for kernels, is_recomputed, pass_tokens in dict.fromkeys(trials):
        model = LanguageModel(network, replace(paths, kernels=kernels), BF16).set_recomputation(is_recomputed)
        result = measure(partial(_update, partial(_our_gradient, model, work, pass_tokens), adam), 2)
        name = f"head={kernels.head} attention={kernels.attention} layers={kernels.layers}, {pass_tokens} a pass"
        report(name, is_recomputed, result)


@torch.no_grad()
def _our_rollout(model: LanguageModel, requests: list[Request]) -> None:
    """Drives the decoding batch itself, since the generator's settings need libraries that a GPU machine may lack."""
    prefixes = [Prefix(np.array(request.prompt_ids)) for request in requests]
    rows = [
        Row(each, seed, ROLLOUT_TOKENS, own)
        for each, own in zip(requests, prefixes, strict=True)
        for seed in each.seeds
    ]
    with model.autocast(), prepacked_weights(model):
        batch = DecodeBatch(SharedPromptDecoder(model, max_tokens=0), model.network.device)
        while len(rows[0].token_ids) < ROLLOUT_TOKENS:
            sampling = SimpleNamespace(temperature=1.0, top_p=1.0, top_k=None)
            drawn = batch.draw() if batch.rows else batch.admit(rows, sampling)
            for row, token_ids in zip(rows, drawn.tokens.tolist(), strict=True):
                row.token_ids += token_ids


def time_rollout(shapes: list[str], _: float) -> None:
    print(f"\nA rollout of {RESPONSES} responses of {ROLLOUT_TOKENS} tokens to each of {ROLLOUT_PROMPTS} such prompts")
    for shape in shapes:
        _time_rollout(shape)


def _time_rollout(shape: str) -> None:
    prompts = [group.prompt_ids for group in groups(ROLLOUT_PROMPTS)]
    requests = [Request(ids, [number * RESPONSES + n for n in range(RESPONSES)]) for number, ids in enumerate(prompts)]

    def report(name: str, result: Measure) -> None:
        rate = ROLLOUT_PROMPTS * RESPONSES * ROLLOUT_TOKENS / result.seconds
        print(f"  {shape:<5} {name:<62} {result} {rate:7.0f} tokens/s {result.added_gb:5.1f} GB added", flush=True)

    network, ids = _network(shape).to(BF16), torch.tensor(prompts, device=GPU)
    generate = partial(network.generate, ids, do_sample=True, top_k=0, num_return_sequences=RESPONSES)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):  # cuDNN plans anew each token
        lengths = iter((4, ROLLOUT_TOKENS))  # a few tokens warm it up
        result = measure(lambda: generate(max_new_tokens=next(lengths)), 1)
    report("transformers' generate, with bf16 weights", result)
    paths = _probed(network.float())
    report(str(paths.kernels), measure(partial(_our_rollout, LanguageModel(network, paths, BF16), requests), 2))
