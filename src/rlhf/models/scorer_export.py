"""Saves a scorer, which is a body with a value head, as the classifier of transformers that gives the same scores.

A reward model becomes a sequence classifier. A process reward model, which scores by step, becomes a token classifier.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.classifier_classes import classifier_class, has_classifier
from rlhf.models.lora import TrainedParts
from rlhf.models.multimodal import is_text_part, text_decoder
from rlhf.models.pretrained import INPUT_FORMAT_KEY, Pretrained
from rlhf.models.value_head import ValueHead
from rlhf.types import ModelStats


def _meta_classifier(config: PreTrainedConfig, is_by_step: bool) -> tuple[PreTrainedModel, str]:
    """Builds the family's classifier on the meta device, and returns it with the name of its head."""
    kind = "Token" if is_by_step else "Sequence"
    if has_classifier(config, is_by_step):
        with torch.device("meta"):
            network = classifier_class(config, is_by_step).from_config(config, dtype=torch.float32)
        heads = {name: part for name, part in network.named_children() if part is not network.base_model}
        match [(name, part) for name, part in heads.items() if list(part.parameters())]:
            case [(name, nn.Linear() as head)] if (head.bias is not None) == is_by_step:
                return network, name
    raise UserError(
        f"model.path: transformers has no {kind.lower()} classifier with one linear head for a {config.model_type}, so "
        "the result couldn't be loaded. Start from a model of another family."
    )


def expect_scorer(pretrained: Pretrained, is_by_step: bool) -> None:
    """Refuses, before training starts, a model whose family has no classifier that it could be exported as."""
    _meta_classifier(copy.deepcopy(pretrained.config), is_by_step)


def save_scorer_description(
    pretrained: Pretrained, input_format: Mapping[str, Any], stats: ModelStats, last_tokens: Sequence[int], folder: Path
) -> None:
    """Writes a scorer's configuration and tokenizer, with its labels, input format and statistics.

    transformers reads a score at the last token that isn't padding, so none of `last_tokens` may be the padding.
    """
    pretrained.save_description([], folder)
    (folder / transformers.utils.GENERATION_CONFIG_NAME).unlink()
    tokenizer, config = copy.deepcopy(pretrained.tokenizer), copy.deepcopy(pretrained.config)
    added = [token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special]
    usable = [tokenizer.pad_token_id, tokenizer.unk_token_id, *added]
    padding = next((i for i in usable if i not in (None, *last_tokens) and i < pretrained.vocabulary_size), None)
    tokenizer.pad_token_id = config.pad_token_id = config.get_text_config().pad_token_id = padding
    labels = ["bad", "good"] if "step_separator" in input_format else ["score"]
    config.id2label, config.label2id = dict(enumerate(labels)), {label: at for at, label in enumerate(labels)}
    config.update({INPUT_FORMAT_KEY: dict(input_format), **stats})
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class ScorerExport:
    """The classifier that a scorer is exported as. Its `network` shares the language model's body.

    As in training, the language model loses its own head to `value_head`, into which the trained head is loaded.
    """

    def __init__(self, language_model: PreTrainedModel, config: PreTrainedConfig) -> None:
        is_by_step = "step_separator" in getattr(config, INPUT_FORMAT_KEY)
        self.task = "TOKEN_CLS" if is_by_step else "SEQ_CLS"
        self.network, self.head_name = _meta_classifier(config, is_by_step)
        self._body, self._prefix = language_model.base_model, self.network.base_model_prefix
        # A classifier with towers holds its text decoder deeper down, and an adapter needs the names used there.
        place = text_decoder(self.network) if is_text_part(language_model, config) else self.network.base_model
        self._place = next(name for name, module in self.network.named_modules() if module is place)
        self.network.set_submodule(self._place, self._body)
        head = self.network.get_submodule(self.head_name).to_empty(device="cpu")
        assert isinstance(head, nn.Linear)
        self.value_head = ValueHead(head.in_features, torch.device("cpu"), is_by_step)
        language_model.set_output_embeddings(nn.Identity())

    def moved(self, parts: TrainedParts) -> TrainedParts:
        """Returns the parts of the language model under the names that they have in the classifier."""
        fields: dict[str, Any] = {
            field: [re.sub(rf"^{self._prefix}\.", f"{self._place}.", name) for name in getattr(parts, field)]
            for field in ("linears", "stacks", "modules", "layers_with_rows")
        }
        return replace(parts, **fields)

    def drop_empty_towers(self) -> None:
        """Leaves the classifier only the language model's body, under the names that it has there."""
        setattr(self.network, self._prefix, self._body)

    @torch.no_grad()
    def copy_head(self) -> None:
        """Copies `value_head` into the classifier's head, and into an adapter's copy of that head if there is one.

        Of two labels the first stays at 0, so that the value is the log-odds of the second.
        """
        for name, weight in self.network.get_submodule(self.head_name).named_parameters():
            weight.zero_()[-1:] = self.value_head.get_parameter(name.rpartition(".")[2])
