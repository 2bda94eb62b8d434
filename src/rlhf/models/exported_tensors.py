"""Turns a trained network into the tensors of its files, a layer at a time: merged, cast, checked and renamed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlhf.errors import UserError
from rlhf.models.file_layout import FileLayout, FileNames
from rlhf.models.merged_weights import OF_ADAPTER, Gather, adapted_weights, plain_name

_LAYER = re.compile(r".*?\.\d+\.")


class ExportedTensors:
    """What the files of a network hold. Its weights may be placeholders, whose numbers `read` returns.

    With a `layout`, the files repeat those that the model came in, where its tensors had `file_names`.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        read: Gather,
        dtype: torch.dtype,
        layout: FileLayout | None,
        file_names: FileNames | None,
    ) -> None:
        self._read, self._dtype, self._layout = read, dtype, layout or FileLayout([], {}, {})
        self._rename = file_names.rename if file_names else partial(revert_weight_conversion, network)
        self._adapted, self._weights = adapted_weights(network), set(network.parameters())
        self._layers = defaultdict[str, dict[str, Tensor]](dict)
        vocabulary = network.config.get_text_config().vocab_size
        for name, tensor in _written_tensors(network, set(file_names.targets.values()) if file_names else set()):
            layer = match[0] if (match := _LAYER.match(name)) else name if vocabulary in tensor.shape else ""
            self._layers[layer][name] = tensor
        # transformers loads these in fp32 whatever the model's type, as it does a router's bias.
        self._kept_in_fp32 = [*(network._keep_in_fp32_modules_strict or ())]
        if dtype == torch.float16:
            self._kept_in_fp32 += network._keep_in_fp32_modules or ()

    def planned(self) -> dict[str, Tensor]:
        """Returns the files' tensors on the meta device, for which nothing is read."""
        planned: dict[str, Tensor] = {}
        for layer in self._layers.values():
            empty = {name: self._cast(name, torch.empty_like(each, device="meta")) for name, each in layer.items()}
            planned |= self._layout.with_copies(self._rename(empty))
        return planned | self._layout.untrained

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for layer in self._layers.values():
            yield from self._layout.with_copies(self._rename({n: self._final(n, t) for n, t in layer.items()})).items()
        yield from self._layout.untrained.items()

    def _final(self, name: str, tensor: Tensor) -> Tensor:
        """Reads, merges and casts a tensor, and refuses a weight that isn't finite before or after."""
        merge = self._adapted.get(id(tensor))
        cast = self._cast(name, trained := merge(self._read) if merge else self._read(tensor))
        if tensor in self._weights and cast.is_floating_point() and not _is_finite(cast):
            cause_and_fix = "as trained. Export an earlier checkpoint, or train again with a lower optimizer.lr."
            if _is_finite(trained):
                type_name = str(self._dtype).removeprefix("torch.")
                cause_and_fix = f"in {type_name}, whose range is too small. Set model.save_dtype=fp32."
            raise UserError(f"No model was written, because {name} isn't finite {cause_and_fix}")
        return cast

    def _cast(self, name: str, tensor: Tensor) -> Tensor:
        is_kept = any(re.search(part.replace("*", ".*"), name) for part in self._kept_in_fp32)
        return tensor.to(self._dtype) if tensor.is_floating_point() and not is_kept else tensor


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())  # it needs no copy of the tensor


def _written_tensors(network: PreTrainedModel, in_files: set[str]) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors to write, without the adapter's. A tied one has each name that it came with, or else one."""
    named = network.state_dict(keep_vars=True).items()
    tensors = {plain_name(name): tensor for name, tensor in named if not OF_ADAPTER.search(name)}
    seen = {tensor for name, tensor in tensors.items() if name in in_files}
    tied, ignored = getattr(network, "all_tied_weights_keys", None) or (), network._keys_to_ignore_on_save or ()
    for name, tensor in sorted(tensors.items(), key=lambda item: item[0] in tied):
        if name in in_files or (tensor not in seen and name not in ignored):
            seen.add(tensor)
            yield name, tensor
