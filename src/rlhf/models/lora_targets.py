"""Chooses the linear layers and the experts' weights that get LoRA's two matrices."""

from collections.abc import Mapping, Sequence, Set

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError, did_you_mean
from rlhf.models.experts import stacked_weights
from rlhf.models.multimodal import VisionUse, text_decoder, vision_names
from rlhf.models.peft_layers import vocabulary_layers


def find_targets(
    network: PreTrainedModel, endings: Sequence[str] | None, version: int, use: VisionUse
) -> tuple[list[str], list[str]]:
    """Returns the names of the linear layers and of the stacked weights that `target_modules` selects.

    The head is never adapted: it may be tied to the embeddings, and the fused head reads its weight directly.
    """
    body = set((text_decoder(network) if version > 1 else network).modules())
    everywhere = [
        name
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not network.get_output_embeddings()
    ]
    of_vision = vision_modules(network) if use == "trained" else set()
    linears = [name for name in everywhere if network.get_submodule(name) in body or name in of_vision]
    stacks = [name for name in stacked_weights(network) if version > 1 and _parent(network, name) in body]
    if endings is None:
        left_out = {name for name in linears if _is_router(network, name) or _is_bypassed_by_mamba(network, name)}
        left_out |= {name for name in linears if hasattr(network.get_submodule(name), "n_groups")}  # peft can't group
        return [name for name in linears if version == 1 or name not in left_out], stacks
    for name in vocabulary_layers(network):
        if given := [ending for ending in endings if _ends_with(name, ending)]:
            raise UserError(
                f"model.lora.target_modules: no linear layer of the body is called {given[0]}. To train it, name "
                "it in model.lora.modules_to_save, or name tokens in model.lora.trainable_token_indices."
            )
    spellings = {name: [name] for name in everywhere} | {name: _spellings_of_stack(name) for name in stacks}
    chosen = matching(
        "target_modules",
        endings,
        spellings,
        "linear layer of the body",
        vision_modules(network) if use == "frozen" else set(),
    )
    if {*chosen}.isdisjoint([*linears, *stacks]):
        raise UserError("model.lora.target_modules names only layers of towers, which text never passes. Name others.")
    return [name for name in linears if name in chosen], [name for name in stacks if name in chosen]


def vision_modules(network: PreTrainedModel) -> set[str]:
    """Returns the names of the modules that hold weights of the vision tower or its projector, and no others."""
    of_vision = vision_names(network)
    held = ((name, {own for own, _ in module.named_parameters(name)}) for name, module in network.named_modules())
    return {name for name, weights in held if weights and weights <= of_vision} if of_vision else set()


def _parent(network: nn.Module, name: str) -> nn.Module:
    return network.get_submodule(name.rpartition(".")[0])


def _is_router(network: nn.Module, name: str) -> bool:
    """Tells whether a linear layer chooses a mixture's experts. In most families the router is no linear layer."""
    block, gate, _ = f"{name}.".partition(".gate.")
    return ".router." in f"{name}." or (bool(gate) and hasattr(network.get_submodule(block), "experts"))


def _is_bypassed_by_mamba(network: nn.Module, name: str) -> bool:
    """Tells whether a Mamba layer may read this linear layer's weight without calling it, and so miss its adapter."""
    return name.endswith((".out_proj", ".dt_proj")) and all(hasattr(_parent(network, name), w) for w in ("A_log", "D"))


def _spellings_of_stack(name: str) -> list[str]:
    """Returns the names that select a stacked weight: its own, its module's, and those of the layers fused in it."""
    module, _, weight = name.rpartition(".")
    return [name, module, *([f"{module}.gate_proj", f"{module}.up_proj"] if weight == "gate_up_proj" else [])]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def matching(
    key: str, endings: Sequence[str], spellings: Mapping[str, Sequence[str]], kind: str, frozen: Set[str]
) -> list[str]:
    """Returns the names of which some spelling has one of the endings, less those of a `frozen` vision tower.

    Each ending must select some name.
    """
    found: set[str] = set()
    for ending in endings:
        if not (names := {name for name, own in spellings.items() if any(_ends_with(each, ending) for each in own)}):
            known = sorted({each.rpartition(".")[2] for own in spellings.values() for each in own})
            raise UserError(
                f"model.lora.{key}: no {kind} is called {ending}.{did_you_mean(ending, known)} "
                f"There are {', '.join(known)}."
            )
        if names <= frozen:
            raise UserError(
                f"model.lora.{key}: {ending} is a part of the vision tower, which is frozen. Set "
                "model.freeze_vision=false, or leave it out."
            )
        found |= names - frozen
    return [name for name in spellings if name in found]
