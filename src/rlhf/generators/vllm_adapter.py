"""Has vLLM run a LoRA adapter on the model's own files, so that only the adapter is sent to it.

Merging would send the whole model after every step, and round away any change that is small beside a bf16 weight.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from rlhf.generators.transfer import unpack_bucket
from rlhf.models.lora import LoraSettings
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import WeightProvider
from rlhf.types import WeightBucket

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # on which vLLM's adapters have been compared with the trainer's
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can make room for


def adapter_room(pretrained: Pretrained, lora: LoraSettings) -> int | None:
    """Returns vLLM's `max_lora_rank` for an adapter that it can run on this model's files, and otherwise None."""
    is_plain_base = not (pretrained.is_an_adapter or pretrained.quantization or lora.quantize)
    is_only_lora = lora.rank and not (lora.modules_to_save or lora.trainable_token_indices)
    if is_plain_base and is_only_lora and pretrained.config.model_type in _FAMILIES:
        return next((rank for rank in _RANKS if rank >= lora.rank), None)
    return None


def adapter_weights(policy: WeightProvider) -> Iterator[tuple[str, Tensor]]:
    """Yields the adapter's whole matrices, under the names that peft saves. All ranks must iterate together."""
    model, full_tensor = policy.parts()
    for name in (name for name in model.stored() if ".lora_" in name):  # a shared critic's head is stored too
        module = name.removeprefix("network.").rsplit(".", 2)[0]
        yield f"base_model.model.{module}.weight", full_tensor(name).detach()


class ReceivedAdapter:
    """Collects an adapter in the engine's process, and writes it as peft would: vLLM takes one only from files."""

    def __init__(self, lora: LoraSettings) -> None:
        self._lora, self._tensors = lora, dict[str, Tensor]()

    def take(self, bucket: WeightBucket) -> None:
        self._tensors.update(unpack_bucket(bucket))

    @contextmanager
    def written(self) -> Iterator[str]:
        """Provides a folder with the adapter that has been taken since the last call."""
        tensors, self._tensors = self._tensors, {}
        modules = sorted({name.split(".")[-3] for name in tensors})
        config = {"r": self._lora.rank, "lora_alpha": self._lora.alpha, "target_modules": modules}
        with tempfile.TemporaryDirectory(prefix="rlhf-adapter-") as folder:
            Path(folder, "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
            save_file(tensors, Path(folder, "adapter_model.safetensors"))
            yield folder
