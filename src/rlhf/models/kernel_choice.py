"""Chooses each kernel's backend by trying it on the device that will run it, against the model's own forward pass."""

import gc
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.errors import UserError, first_line
from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.backends import PREFERRED, PREFERRED_ON_CPU, REFERENCE, Kernels, why_unavailable
from rlhf.kernels.decoding import shared_prompt_attention
from rlhf.kernels.kv_cache import CacheLength, LayerCache, RowLayout
from rlhf.kernels.recurrence import Recur
from rlhf.models import rounding
from rlhf.models.attention import IMPLEMENTATION
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.layer_kernels import has_layer_kernels, look_alikes, set_layer_kernels
from rlhf.models.packing import pack
from rlhf.models.peft_layers import vocabulary_layers
from rlhf.models.probe import probe_groups
from rlhf.models.proxy_models import first_layers, shrink_biases, shrink_logits, with_short_windows
from rlhf.models.recurrent_layers import has_recurrence_kernels
from rlhf.types import Group

log = logging.getLogger(__name__)

# A kernel may be off by a few times what rounding does to the model's own pass, plus this much.
_TOLERANCE = {torch.float32: rounding.TOLERANCE, torch.bfloat16: 1e-2, torch.float16: 1e-2}
_PLAIN = FastPaths(packed_attention=False, fused_head=None)
_TEMPERATURE = 0.7
_STEP_TOLERANCE = 0.05  # of a recurrent layer's output. Its kernels round to bf16 or tf32 in any precision
_SHAPES = [(37, [3]), (70, [20, 131])]  # lengths of prompts and of their branches, beyond a kernel's tile


@dataclass(frozen=True)
class Candidates:
    """The backends to try for one part of a model, best first. If an explicit choice fails, that is an error."""

    backends: list[str]
    is_explicit: bool


def kernel_candidates(wanted: Mapping[str, str], device: torch.device, dtype: torch.dtype) -> dict[str, Candidates]:
    """Turns `model.kernels` into the backends to try for each part, and refuses a named one that can't run here."""
    candidates = {}
    for part, backend in wanted.items():
        if backend == "auto":
            preferred = (PREFERRED if device.type == "cuda" else PREFERRED_ON_CPU).get(part, [])
            present = [each for each in preferred if not why_unavailable(each, device, dtype)]
            candidates[part] = Candidates(present, is_explicit=False)
        elif problem := why_unavailable(backend, device, dtype):
            raise UserError(f"model.kernels.{part}={backend} {problem}")
        elif backend != REFERENCE:
            candidates[part] = Candidates([backend], is_explicit=True)
    return candidates


def choose_kernels(
    network: PreTrainedModel,
    paths: FastPaths,
    candidates: Mapping[str, Candidates],
    device: torch.device,
    dtype: torch.dtype,
) -> Kernels:
    """Returns, for each part, the first candidate that agrees with the model's own forward pass on `device`.

    `network` must be in fp32. It may be on any device, and isn't changed.
    """
    test, chosen = _KernelTest(network, paths, device, dtype), Kernels()
    for part, each in candidates.items():
        for backend in each.backends:
            kernels = replace(chosen, **{part: backend})
            is_needed = _is_needed(network, paths, part, backend)
            fault = test.find_fault(part, kernels) if is_needed else "the model has no part that it could run"
            if fault is None:
                chosen = kernels
                break
            if each.is_explicit:
                raise UserError(f"model.kernels.{part}={backend} can't be used: {fault}. Choose auto.")
            if is_needed:
                log.warning("Not using model.kernels.%s=%s: %s.", part, backend, fault)
    if device.type != "cpu":  # a proxy's routers and recurrent layers are in reference cycles, with their weights
        del test
        gc.collect()
    if chosen.layers != REFERENCE and (kept := look_alikes(network)):
        log.info("These layers keep their own code, since no kernel is known to match it: %s.", ", ".join(kept))
    return chosen


def _is_needed(network: PreTrainedModel, paths: FastPaths, part: str, backend: str) -> bool:
    """Tells whether the model would ever call this part's kernel."""
    if part == "layers":
        return has_layer_kernels(network, backend)
    if part == "recurrence":
        return has_recurrence_kernels(network)
    return paths.fused_head is not None if part == "head" else paths.packed_attention


class _KernelTest:
    """Compares kernels with the model's own pass, on a proxy that is small enough for any device."""

    def __init__(self, network: PreTrainedModel, paths: FastPaths, device: torch.device, dtype: torch.dtype) -> None:
        self._network, self._paths, self._device, self._dtype = network, paths, device, dtype

    def find_fault(self, part: str, kernels: Kernels) -> str | None:
        """Returns why the backend of `part` in `kernels` can't be used, or None if it can."""
        try:
            expected = self._exact
        except Exception as reason:
            return f"the model's own pass, with which it would be compared, failed: {first_line(reason).rstrip('.')}"
        # A kernel that doesn't compile or launch here is as useless as one that is wrong.
        try:
            if part == "decoding":
                return self._find_decoding_fault(kernels.decoding)
            for name, found in self._results(replace(self._paths, kernels=kernels), self._dtype).items():
                error = _distance(name, found, expected[name])
                if not (error <= _TOLERANCE[self._dtype] or error <= (allowed := self._allowed[name])):
                    return f"{name} differ from the model's own by {error:.2g}, where {allowed:.2g} is allowed"
            if part == "recurrence" and self._paths.packed_attention:
                return self._find_step_fault(replace(self._paths, kernels=kernels))
        except Exception as reason:
            return first_line(reason).rstrip(".")
        finally:
            set_layer_kernels(self._proxy, REFERENCE)  # or reference cycles would keep its weights in memory
        return None

    @cached_property
    def _proxy(self) -> PreTrainedModel:
        is_packed = self._paths.packed_attention
        proxy = first_layers(with_short_windows(self._network) if is_packed else self._network, self._device)
        shrink_biases(proxy)
        return proxy

    @cached_property
    def _groups(self) -> list[Group]:
        half = (getattr(self._network.config.get_text_config(), "max_position_embeddings", None) or 1024) // 2
        shapes = [(min(prompt, half), [min(branch, half) for branch in branches]) for prompt, branches in _SHAPES]
        return probe_groups(self._proxy, shapes)

    def _model(self, paths: FastPaths, dtype: torch.dtype) -> LanguageModel:
        if self._paths.packed_attention:
            self._proxy.set_attn_implementation(IMPLEMENTATION if paths.packed_attention else "eager")
        return LanguageModel(self._proxy, paths, dtype)

    @cached_property
    def _exact(self) -> dict[str, Tensor]:
        """The results of the model's own pass in fp32, with which every kernel is compared."""
        shrink_logits(self._model(_PLAIN, torch.float32).network, self._groups[-1].prompt_ids)
        return self._results(_PLAIN, torch.float32)

    @cached_property
    def _allowed(self) -> dict[str, float]:
        """How far a kernel may be from each exact result. It costs more passes, so it waits until a kernel differs."""

        def distances(results: dict[str, Tensor]) -> dict[str, float]:
            return {name: _distance(name, results[name], exact) for name, exact in self._exact.items()}

        if self._dtype != torch.float32:
            rounded = distances(self._results(_PLAIN, self._dtype))
            return {name: _TOLERANCE[self._dtype] + rounding.MARGIN * effect for name, effect in rounded.items()}
        draws = []
        for seed in rounding.SEEDS:
            with rounding.noisy_layers(self._proxy, seed):
                draws.append(distances(self._results(_PLAIN, self._dtype)))
        return {name: rounding.allowance(effects[name] for effects in draws) for name in self._exact}

    @torch.enable_grad()
    def _results(self, paths: FastPaths, dtype: torch.dtype) -> dict[str, Tensor]:
        """Runs forward and backward. The embeddings' gradient has passed through the backward pass of every kernel."""
        model = self._model(paths, dtype)
        vocabulary_weights: list[Any] = [layer.weight for layer in vocabulary_layers(self._proxy).values()]
        vectors = [weight for weight in model.parameters() if weight.ndim == 1]
        weights = [weight.requires_grad_() for weight in (*vocabulary_weights, *vectors)]
        logprobs, entropy, _ = model(pack(self._groups, self._device), _TEMPERATURE)
        positions = torch.arange(len(logprobs), device=self._device)
        loss = (logprobs * positions.cos() + entropy * positions.sin()).sum()
        embeddings, head, *rest = torch.autograd.grad(loss, weights, materialize_grads=True)
        results = {"log-probs": logprobs.detach(), "entropies": entropy.detach()}
        results |= {"the embeddings' gradients": embeddings, "the head's gradients": head}
        return results | ({"the norms' and biases' gradients": torch.cat(rest)} if rest else {})

    @torch.no_grad()
    def _find_step_fault(self, paths: FastPaths) -> str | None:
        """Has each recurrent layer take a row's last token as a decoding step, for which it has other kernels."""
        batch, model, errors = pack(self._groups[:1], self._device), self._model(paths, self._dtype), []

        def mix(_: object, layer: Recur, row: Tensor) -> Tensor:
            whole, stepped = layer(row[None], None)[0], layer(row[None, -1:], layer(row[None, :-1], None)[1])[0]
            errors.append(rounding.relative_error(stepped, whole[:, -1:]))
            return whole[0]

        with model.autocast():
            model.packed_states(batch.predictors[:1], batch.input_ids, batch.position_ids, batch.attend, mix)
        wrong = [error for error in errors if not error <= _STEP_TOLERANCE]
        return f"a decoding step differs from the whole sequence by {wrong[0]:.2g}" if wrong else None

    @torch.no_grad()
    def _find_decoding_fault(self, backend: str) -> str | None:
        """Decodes a packed row's last token again in each layer, and compares with attention over its sequence."""
        batch, wrong = pack(self._groups, self._device), []
        lengths = [len(group.prompt_ids) for group in self._groups]
        keys = batch.segments.key_indices[-batch.segments.key_lengths[-1] :]
        prompts, own = [torch.arange(lengths[0], device=self._device), keys[: lengths[-1]]], keys[lengths[-1] :]
        written = CacheLength(own.new_tensor([len(own) - 1]), len(own) - 1, is_even=True)
        layout = RowLayout.of(lengths, [1], self._device)
        generator = torch.Generator().manual_seed(0)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            cache = LayerCache.of([(key[places], value[places]) for places in prompts], rows=1, row_tokens=len(own))
            for cached, states in zip(cache.own, (key, value), strict=True):
                cached[0, :, :-1] = states[own[:-1]].transpose(0, 1)
            found = shared_prompt_attention(
                query[-1:], key[-1:], value[-1:], cache, layout, written, replace(options, backend=backend)
            )
            with torch.autocast(self._device.type, enabled=False):
                exact = batch.attend(query.float(), key.float(), value.float(), options)
                noisy_keys = (rounding.with_noise(key.float(), generator) for _ in rounding.SEEDS)
                noisy = (batch.attend(query.float(), each, value.float(), options) for each in noisy_keys)
                allowed = rounding.allowance(_distance("attention", each[-1:], exact[-1:]) for each in noisy)
            if not (error := _distance("attention", found, exact[-1:])) <= max(allowed, _TOLERANCE[self._dtype]):
                wrong.append(error)
            return exact.to(value.dtype)

        model = self._model(self._paths, self._dtype)
        with model.autocast():
            model.packed_states(batch.predictors[:1], batch.input_ids, batch.position_ids, attend, batch.mix, REFERENCE)
        return f"it differs from attention over the whole sequence by {wrong[0]:.2g}" if wrong else None


def _distance(name: str, found: Tensor, expected: Tensor) -> float:
    """Measures log-probs and entropies at the worst token, since a kernel may fail at one edge alone.

    Other results are measured relative to their norm.
    """
    if name in ("log-probs", "entropies"):
        return float((found - expected).abs().max())
    return rounding.relative_error(found, expected)
