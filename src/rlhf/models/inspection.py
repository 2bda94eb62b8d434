"""Runs the start-up probes that a run's settings call for, on a whole model or on its first layers."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.kernels.backends import Kernels
from rlhf.models.kernel_choice import choose_kernels, kernel_candidates
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.lora_warnings import warn_of_unlearnt_tokens
from rlhf.models.packing import pack
from rlhf.models.pretrained import Pretrained
from rlhf.models.probe import (
    choose_paths,
    choose_recomputation,
    expect_causal,
    expect_images_to_work,
    expect_routers,
    probe_groups,
)
from rlhf.models.recompute import recomputation_for
from rlhf.models.recurrent_layers import recurrent_layers
from rlhf.models.tensor_parallel import expect_parts_to_add_up
from rlhf.types import ParallelDims, Recomputation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """How to build a model that has been probed, which the first rank tells the others."""

    config: PreTrainedConfig
    paths: FastPaths
    recomputation: Recomputation


class Inspection:
    """Probes one model for one use. `device` is where the model will run, wherever it is probed.

    A kernel that is asked for and isn't installed is refused here already, before any weights are read.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        device: torch.device,
        compute_dtype: torch.dtype,
        dims: ParallelDims,
        *,
        must_be_causal: bool,
        replays_routing: bool,
        added_targets: Mapping[int, str],
    ) -> None:
        self._pretrained, self._settings = pretrained, pretrained.settings
        self._device, self._dtype, self._dims = device, compute_dtype, dims
        self._must_be_causal, self._replays_routing, self._targets = must_be_causal, replays_routing, added_targets
        self._candidates = kernel_candidates(self._settings.kernels.model_dump(), device, compute_dtype)

    def of_network(self, network: PreTrainedModel, whole: PreTrainedModel) -> FastPaths:
        """Chooses paths and kernels on an fp32 network, which has all or the first layers of `whole` and no adapter."""
        settings, name = self._settings, f"{self._pretrained.key}.path: {self._settings.path}"
        if (processor := self._pretrained.processor) is not None:
            expect_images_to_work(network, processor, name)
        paths = choose_paths(network, processor)
        if not paths.packed_attention and self._must_be_causal:
            expect_causal(network, name)
        for key, size in {"context_parallel": self._dims.context, "tensor_parallel": self._dims.tensor}.items():
            if size > 1 and not paths.packed_attention:
                raise UserError(f"strategy.{key} needs packed attention, which {settings.path} can't use.")
            if size > 1 and recurrent_layers(network):
                raise UserError(
                    f"strategy.{key} needs packed attention alone, and {settings.path} has recurrent layers too."
                )
        paths = replace(paths, kernels=choose_kernels(network, paths, self._candidates, self._device, self._dtype))
        if settings.lora.rank and self._targets:
            warn_of_unlearnt_tokens(network, settings.lora.parts(whole, settings.vision_use), self._targets)
        log.info(
            "Loaded %s for %s: %s attention, %s head, %s compute. Kernels: %s.",
            settings.path,
            self._device,
            "packed" if paths.packed_attention else "plain",
            "plain" if paths.fused_head is None else "fused",
            str(self._dtype).removeprefix("torch."),
            paths.kernels,
        )
        return paths

    def of_passes(self, model: LanguageModel) -> Recomputation:
        """Checks the routers and sets gradient checkpointing, on a model that has no kernels yet."""
        settings, is_packed = self._settings, model.paths.packed_attention
        if settings.balance_loss_coef:
            expect_routers(model, "model.balance_loss_coef")
        if self._replays_routing:
            expect_routers(model, "generator.replay_routing")
            if not is_packed:
                raise UserError(f"generator.replay_routing needs packed attention, which {settings.path} can't use.")
        choose_recomputation(model, recomputation_for(settings.gradient_checkpointing, self._device, is_packed))
        return model.recomputation

    def of_host_copy(self, network: PreTrainedModel, whole: PreTrainedModel) -> Findings:
        """Runs all probes on a copy in host memory that is made for them, and will be thrown away."""
        with _all_threads(self._device):
            paths = self.of_network(network, whole)
            model = LanguageModel(network, replace(paths, kernels=Kernels()))
            if self._dims.tensor > 1:
                batch = pack(probe_groups(network), network.device)
                expect_parts_to_add_up(network, self._dims.tensor, lambda: model(batch, 1.0))
            model.compute_dtype = self._dtype
            return Findings(whole.config, paths, self.of_passes(model))


@contextmanager
def _all_threads(device: torch.device) -> Iterator[None]:
    """Lends the host's cores to a GPU's rank, which launchers leave one thread: too few to probe a large model."""
    threads = torch.get_num_threads()
    if device.type != "cpu":
        torch.set_num_threads(min(os.cpu_count() or 1, 32))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
