"""Makes a model that is ready to run from its files: loads it, probes it, and adds its adapter and heads."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.attention import IMPLEMENTATION
from rlhf.models.kernel_choice import choose_kernels, kernel_candidates
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.lora import compute_quantized_in
from rlhf.models.lora_warnings import warn_of_unlearnt_tokens
from rlhf.models.multimodal import freeze_towers, set_decoder_attention, trains_towers
from rlhf.models.peft_layers import original
from rlhf.models.pretrained import Pretrained
from rlhf.models.probe import choose_paths, choose_recomputation, expect_causal, expect_images_to_work, expect_routers
from rlhf.models.recompute import recomputation_for
from rlhf.models.recurrent_layers import recurrent_layers
from rlhf.models.value_head import ValueHead
from rlhf.models.vision import Vision
from rlhf.protocols import Ranks
from rlhf.seeds import derive_seed
from rlhf.types import Recomputation

log = logging.getLogger(__name__)

# What a model outputs. "tokens" is the language-model head, and "both" adds a value head to it. The others have only a
# head that gives one number a token: a critic's value, a reward model's score, or the log-odds that a step is good.
Heads = Literal["tokens", "both", "values", "scores", "steps"]


@dataclass(frozen=True)
class _ModelSummary:
    """What the first rank tells the others about the model that it has loaded: everything but the weights."""

    config: PreTrainedConfig
    paths: FastPaths
    recomputation: Recomputation
    buffers: dict[str, Tensor]
    shapes: list[tuple[str, torch.Size, bool]]


def _shapes(model: LanguageModel) -> list[tuple[str, torch.Size, bool]]:
    return [(name, weight.shape, weight.requires_grad) for name, weight in model.named_parameters()]


@dataclass(frozen=True)
class LanguageModelSpec:
    """A language model that isn't loaded yet. A strategy decides where, and on which ranks, it loads."""

    pretrained: Pretrained
    seed: int = 0
    context_parallel: int = 1
    heads: Heads = "tokens"
    added_targets: Mapping[int, str] = field(default_factory=dict)  # see `AlgorithmSettings.added_targets`
    replays_routing: bool = False

    @property
    def _predicts_tokens(self) -> bool:
        return self.heads in ("tokens", "both")

    def load(self, device: torch.device, compute_dtype: torch.dtype) -> LanguageModel:
        """Loads the whole model onto one device."""
        return self._load_and_probe(device, device, compute_dtype)

    def load_once(self, ranks: Ranks, compute_dtype: torch.dtype) -> LanguageModel:
        """Loads the model into the first rank's host memory, and builds it on the meta device on the other ranks."""
        loaded: list[LanguageModel] = []

        def load() -> _ModelSummary:
            threads = torch.get_num_threads()
            if ranks.device.type != "cpu":  # launchers leave a GPU's rank one thread, too few to probe a large model
                torch.set_num_threads(min(os.cpu_count() or 1, 32))
            loaded.append(model := self._load_and_probe(torch.device("cpu"), ranks.device, compute_dtype))
            torch.set_num_threads(threads)
            buffers = dict(model.named_buffers(remove_duplicate=False))
            return _ModelSummary(model.network.config, model.paths, model.recomputation, buffers, _shapes(model))

        summary = ranks.first(load)
        return ranks.each(lambda: loaded.pop() if loaded else self._build_on_meta(summary, compute_dtype))

    def _build_on_meta(self, summary: _ModelSummary, compute_dtype: torch.dtype) -> LanguageModel:
        """Builds the model that the first rank has loaded, with its buffers but without its weights."""
        network = self.pretrained.meta_network(summary.config)
        if summary.paths.packed_attention:
            set_decoder_attention(network, IMPLEMENTATION)
        model = self._with_adapter_and_heads(network, summary.paths, compute_dtype)
        # Weights are dealt out in order, so any difference would hang or mix them up.
        if _shapes(model) != summary.shapes:
            raise UserError(
                f"{self.pretrained.settings.path} loads with other weights than its configuration describes, so it "
                "can't be sharded. Save it again with save_pretrained, or choose strategy=ddp."
            )
        for name, buffer in summary.buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        return model.set_recomputation(summary.recomputation)

    def _with_adapter_and_heads(
        self, network: PreTrainedModel, paths: FastPaths, compute_dtype: torch.dtype
    ) -> LanguageModel:
        """Adds the LoRA adapter if there is one, and a value head beside or in place of the language-model head."""
        lora, use = self.pretrained.settings.lora, self.pretrained.settings.vision_use
        freeze_towers(network, use)
        if lora.rank:
            lora.add_adapter(network, lora.parts(network, use), derive_seed(self.seed, "lora"))
        processor, cache = self.pretrained.processor, None if trains_towers(network) else self.pretrained.feature_cache
        vision = None if processor is None else Vision(processor, cache)
        model = LanguageModel(network, paths, compute_dtype, self._value_head(network, paths), vision)
        model.replays_routing = self.replays_routing
        return model

    def _value_head(self, network: PreTrainedModel, paths: FastPaths) -> ValueHead | None:
        """Makes the value head if there is one, and takes the language-model head off if that isn't needed."""
        if self.heads == "tokens":
            return None
        if paths.fused_head is None:
            raise UserError(
                f"{self.pretrained.key}.path: a critic or scorer reads the input of a model's head, but that of "
                f"{self.pretrained.settings.path} is no plain linear layer. Give another model for it."
            )
        value_head = ValueHead(
            original(network.get_output_embeddings()).in_features, network.device, self.heads != "scores"
        )
        if not self._predicts_tokens:
            network.set_output_embeddings(torch.nn.Identity())
        return value_head

    def _load_and_probe(
        self, device: torch.device, destination: torch.device, compute_dtype: torch.dtype
    ) -> LanguageModel:
        """Loads the model onto `device`, and chooses its fast paths and the kernels to use on `destination`."""
        settings = self.pretrained.settings
        candidates = kernel_candidates(settings.kernels.model_dump(), destination, compute_dtype)
        network = self.pretrained.load_network(
            device if settings.lora.quantize else None, needs_head=self._predicts_tokens
        )
        torch.nn.Module.to(network, device)
        if settings.lora.quantize:
            compute_quantized_in(network, torch.float32)
        if (processor := self.pretrained.processor) is not None:
            expect_images_to_work(network, processor, f"{self.pretrained.key}.path: {settings.path}")
        paths = choose_paths(network, processor)
        if not paths.packed_attention and self.heads != "scores":  # a score is read at the last token alone
            expect_causal(network, f"{self.pretrained.key}.path: {settings.path}")
        if self.context_parallel > 1 and not paths.packed_attention:
            raise UserError(f"strategy.context_parallel needs packed attention, which {settings.path} can't use.")
        if self.context_parallel > 1 and recurrent_layers(network):
            raise UserError(
                f"strategy.context_parallel needs packed attention alone, and {settings.path} has recurrent layers too."
            )
        kernels = choose_kernels(network, paths, candidates, destination, compute_dtype)
        if settings.lora.rank and self.heads != "values":  # a critic would repeat the policy's warnings
            warn_of_unlearnt_tokens(network, settings.lora.parts(network, settings.vision_use), self.added_targets)
        model = self._with_adapter_and_heads(network, paths, compute_dtype)
        if settings.balance_loss_coef:
            expect_routers(model, "model.balance_loss_coef")
        if self.replays_routing:
            expect_routers(model, "generator.replay_routing")
            if not paths.packed_attention:
                raise UserError(f"generator.replay_routing needs packed attention, which {settings.path} can't use.")
        if not self._predicts_tokens:
            assert isinstance(model.value_head, ValueHead)
            start = model.value_head.load_pretrained(
                self.pretrained.weight_files(), self.pretrained.key, self.heads == "steps"
            )
            log.info(
                "The %s's head starts from %s.",
                "critic" if self.heads == "values" else "scorer",
                "0" if start is None else f"the reward model's `{start}`",
            )
        if settings.lora.quantize:
            compute_quantized_in(model, compute_dtype)
        log.info(
            "Loaded %s for %s: %s attention, %s head, %s compute. Kernels: %s.",
            settings.path,
            destination,
            "packed" if paths.packed_attention else "plain",
            "plain" if paths.fused_head is None else "fused",
            str(compute_dtype).removeprefix("torch."),
            kernels,
        )
        wanted = recomputation_for(settings.gradient_checkpointing, destination, paths.packed_attention)
        # Only now are the kernels set: this probe may run on the host, where they can't.
        choose_recomputation(model, wanted)
        model.set_paths(replace(paths, kernels=kernels))
        return model
