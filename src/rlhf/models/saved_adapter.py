"""Starts from an adapter that peft has saved, by merging it into its base model. peft is imported only when used."""

import json
import re
import textwrap
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.files import ModelFiles
from rlhf.models.peft_layers import vocabulary_layers
from rlhf.models.weight_files import WeightFiles

_FORMATS = [("adapter_model.safetensors", None), ("adapter_model.bin", None)]
_UNMERGEABLE_OPTIONS = {
    "alora_invocation_tokens": "it is an aLoRA, which acts only after its invocation tokens",
    "layer_replication": "it adds layers, by layer_replication",
    "arrow_config": "it routes each token between adapters, by arrow_config",
}
# After a resize peft saves whole modules under two names, and then warns of the one that it doesn't read.
_SPARE_COPIES = r"Found unexpected adapter keys: \[('[^']*\.modules_to_save\.\w+'(, )?)+\]"
_LORA_MATRIX = re.compile(r"base_model\.model\.(?P<layer>.+?)(\.base_layer)*\.lora_A\.")
_TOLERANCE = 1e-3  # of the logits' norm; merging in fp32 only changes the order of sums
_PROBED_TOKENS = 16


class SavedAdapter:
    """A peft adapter that was given as `key.path`, or that such an adapter names as its base.

    Training and export work on plain weights. So an adapter is either merged into weights that give the same logits as
    peft's own `PeftModel`, or refused with the reason.
    """

    def __init__(self, key: str, files: ModelFiles, config_file: Path) -> None:
        import peft

        self.files = files
        self._key = key
        self.config: dict[str, Any] = json.loads(config_file.read_text(encoding="utf-8"))
        if self.config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"):
            raise UserError(f"{key}.path: a scorer's adapter would lose its head. Give the merged model/.")
        if (kind := peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(self.config.get("peft_type", ""))) is None:
            raise self._refusal(f"peft {peft.__version__} doesn't know that method")
        if issubclass(kind, peft.PromptLearningConfig):
            raise self._refusal("it learns virtual tokens, and changes no weight")
        for option, reason in _UNMERGEABLE_OPTIONS.items():
            if self.config.get(option):
                raise self._refusal(reason)

    def _refusal(self, reason: str) -> UserError:
        name = f"the {self.config.get('peft_type')} adapter {self.files.path}"
        return UserError(
            f"{self._key}.path: {name} can't be merged into its base: {reason.rstrip('.')}.\n"
            "Give a whole model, or an adapter that merges into the base that it names, such as a plain LoRA."
        )

    def fits(self, base: PreTrainedModel) -> bool:
        """Tells whether `base`, which needs no weights, has every layer for which the adapter holds LoRA matrices."""
        found = map(_LORA_MATRIX.match, WeightFiles(self.files.find, _FORMATS))
        return {each["layer"] for each in found if each} <= dict(base.named_modules()).keys()

    def vocabulary_size(self, base: PreTrainedModel) -> int:
        """Returns the number of rows that the embeddings had in training. `base` needs no weights.

        peft doesn't record a resize, so it is read off the embeddings that the adapter holds, whole or as token rows.
        """
        files = WeightFiles(self.files.find, _FORMATS)
        if not any(files):
            raise ValueError(f"it has no {_FORMATS[0][0]}")
        layers = "|".join(map(re.escape, vocabulary_layers(base)))
        matrix = re.compile(rf"base_model\.model\.({layers})(\.token_adapter)?(\.base_layer)?\.weight")
        if whole := next(filter(matrix.fullmatch, files), None):
            return len(files[whole])
        given = self.config.get("trainable_token_indices") or self.config.get("token_indices") or []
        indices = [index for each in given.values() for index in each] if isinstance(given, dict) else given
        return max([int(base.config.get_text_config().vocab_size), *(index + 1 for index in indices)])

    @torch.no_grad()
    def merge_into(self, network: PreTrainedModel) -> None:
        """Changes an fp32 model in host memory into the one that peft computes with this adapter."""
        # Some of peft's initialisations draw random numbers, and change the base by them.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            torch.default_generator.manual_seed(0)
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `_merge` sees to that
            warnings.filterwarnings("ignore", _SPARE_COPIES)
            warnings.filterwarnings("error", ".*missing adapter keys")
            _resize(network, self.vocabulary_size(network))
            shapes = _shapes(network)
            try:
                expected, found = self._merge(network)
            except (RuntimeError, ValueError, TypeError, KeyError, AttributeError, UserWarning) as error:
                raise self._refusal(f"peft says: {textwrap.shorten(str(error), 300)}") from error
        if changed := sorted(shapes.items() ^ _shapes(network).items()):
            raise self._refusal(f"it changes the model's structure, at {changed[0][0]}")
        for prefix, layer in vocabulary_layers(network).items():
            for name, weight in layer.named_parameters(prefix):
                if absent := weight.reshape(len(weight), -1).isnan().any(1).nonzero().flatten().tolist():
                    raise self._refusal(f"it holds no numbers for token {absent[0]} in {name}, and nor does the base")
        if not (found - expected).norm() <= _TOLERANCE * expected.norm():
            raise self._refusal("the merged weights give other logits than peft does with the adapter")
        network.requires_grad_()

    def _merge(self, network: PreTrainedModel) -> tuple[Tensor, Tensor]:
        """Merges the adapter, and returns some logits as peft computes them and as the merged model does."""
        from peft import PeftModel

        embeddings: Any = network.get_input_embeddings()
        head, was_tied = network.get_output_embeddings(), network.get_output_embeddings().weight is embeddings.weight
        input_ids = torch.linspace(0, len(embeddings.weight) - 1, _PROBED_TOKENS).long()[None]
        path, revision = self.files.as_folder(needs_weights=True)
        adapted = PeftModel.from_pretrained(network, path, revision=revision, torch_device="cpu")
        expected = adapted(input_ids=input_ids, use_cache=False).logits
        if was_tied:  # otherwise what is merged into the embeddings would reach the head too, and the reverse
            head.weight = nn.Parameter(head.weight.clone())
        adapted.merge_and_unload()
        are_kept = network.get_input_embeddings() is embeddings and network.get_output_embeddings() is head
        if was_tied and are_kept and head.weight.equal(embeddings.weight):
            head.weight = embeddings.weight
            network.config.tie_word_embeddings = True
        return expected, network(input_ids=input_ids, use_cache=False).logits


def _resize(network: PreTrainedModel, size: int) -> None:
    """Resizes the vocabulary. New rows are NaN, so that any which the adapter doesn't fill can be found."""
    if size != (before := network.config.get_text_config().vocab_size):
        network.resize_token_embeddings(size, mean_resizing=False)
        for layer in vocabulary_layers(network).values():
            for weight in layer.parameters():
                weight[before:] = torch.nan


def _shapes(network: PreTrainedModel) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in network.state_dict().items()}
