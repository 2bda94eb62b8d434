"""Makes a model that is ready to run from its files: loaded, adapted, probed and set to recompute."""

import logging
import os
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.attention import IMPLEMENTATION
from rlhf.models.language_model import LanguageModel, Paths
from rlhf.models.lora import compute_quantized_in
from rlhf.models.pretrained import Pretrained
from rlhf.models.probe import choose_paths, choose_recomputation
from rlhf.models.recompute import Recomputation
from rlhf.protocols import Ranks
from rlhf.seeds import derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LanguageBlueprint:
    pretrained: Pretrained
    seed: int = 0
    context_parallel: int = 1

    def load(self, device: torch.device, compute_dtype: torch.dtype) -> LanguageModel:
        return self._probed(device, device, compute_dtype)

    def load_once(self, ranks: Ranks, compute_dtype: torch.dtype) -> LanguageModel:
        loaded: list[LanguageModel] = []

        def load() -> tuple[Paths, Recomputation, dict[str, Tensor]]:
            threads = torch.get_num_threads()
            if ranks.device.type != "cpu":  # launchers leave a GPU's rank one thread, too few to probe a large model
                torch.set_num_threads(min(os.cpu_count() or 1, 32))
            model = self._probed(torch.device("cpu"), ranks.device, compute_dtype)
            torch.set_num_threads(threads)
            loaded.append(model)
            return model.paths, model.recomputation, dict(model.named_buffers(remove_duplicate=False))

        paths, recomputation, buffers = ranks.first(load)
        if loaded:
            return loaded[0]
        model = LanguageModel(self._adapted(self.pretrained.hollow_network()), paths, compute_dtype)
        if paths.packed_attention:
            model.network.set_attn_implementation(IMPLEMENTATION)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
        return model.recomputing(recomputation)

    def _adapted(self, network: PreTrainedModel) -> PreTrainedModel:
        if (lora := self.pretrained.settings.lora).rank:
            lora.add_adapter(network, derive_seed(self.seed, "lora"))
        return network

    def _probed(self, device: torch.device, destination: torch.device, compute_dtype: torch.dtype) -> LanguageModel:
        settings = self.pretrained.settings
        network = self.pretrained.network(quantized_on=device if settings.lora.quantize else None)
        torch.nn.Module.to(network, device)
        paths = choose_paths(network)
        if self.context_parallel > 1 and not paths.packed_attention:
            raise UserError(f"strategy.context_parallel needs packed attention, which {settings.path} can't use.")
        model = LanguageModel(self._adapted(network), paths, compute_dtype)
        if settings.lora.quantize:
            compute_quantized_in(model, compute_dtype)
        log.info(
            "Loaded %s for %s: %s attention, %s head, %s compute.",
            settings.path,
            destination,
            "packed" if paths.packed_attention else "plain",
            "plain" if paths.fused_head is None else "fused",
            str(compute_dtype).removeprefix("torch."),
        )
        wanted = settings.gradient_checkpointing
        if wanted == "auto":
            wanted = "selective" if destination.type == "cpu" else True
        choose_recomputation(model, wanted)
        return model
