"""Loads and runs a reward model: a classifier of transformers, or a model as OpenRLHF or Compose-RL saves it."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
)

from rlhf.errors import UserError, first_line
from rlhf.images.image import Image, shown_in, with_placeholders
from rlhf.images.processor import CONFIG_FILES, Processor
from rlhf.models.classifier_classes import classifier_class
from rlhf.models.files import code_args, explain_load_errors, load_tokenizer, locate
from rlhf.models.multimodal import takes_images
from rlhf.models.pretrained import INPUT_FORMAT_KEY
from rlhf.models.vision import forget_position_shift, on_device, with_token_types
from rlhf.models.weight_files import WeightFiles

_KINDS = AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification
_COMPOSE_RL_BODY = "lm_backbone."
_COMPOSE_RL_HEAD = ["value_head.dense.weight", "value_head.score.weight"]


class ClassifierConfig:
    """A reward model's configuration and tokenizer, which are quick to get."""

    def __init__(self, key: str, path: str, revision: str | None, trust_remote_code: bool = False) -> None:
        self._name = f"{key}.path: {path}"
        self._files = locate(key, path, revision)
        self._trusts = trust_remote_code
        self._explain_errors = partial(explain_load_errors, key, path, trust_key=key)
        with self._explain_errors("configuration"):
            if trust_remote_code:
                self._files.code_files()
            if (file := self._files.find("config.json")) is None:
                if self._files.find("adapter_config.json"):
                    raise UserError(f"{self._name} is a peft adapter. Give the merged model, such as a run's model/.")
                raise ValueError("it has no config.json")
            self._raw_config: dict[str, Any] = json.loads(Path(file).read_text(encoding="utf-8"))
            self._is_compose_rl = "base_config" in self._raw_config
            if self._is_compose_rl:
                self.config = AutoConfig.for_model(**self._raw_config["base_config"])
            else:
                self.config = AutoConfig.from_pretrained(**self._files.loading_args(), trust_remote_code=self._trusts)
        with self._explain_errors("tokenizer"):
            self.tokenizer = load_tokenizer(self._files, self._trusts, config=self.config)

    def count_parameters(self) -> int:
        """Counts the parameters of the body, without loading them."""
        with self._explain_errors("configuration"), torch.device("meta"):
            own = getattr(self.config, "auto_map", {}) if self._trusts else {}
            kind: Any = next((each for each in _KINDS if each.__name__ in own), AutoModel)
            code = code_args(kind, self.config, self._trusts, self._files.revision)
            network = kind.from_config(copy.deepcopy(self.config), **code)
            return int(network.base_model.num_parameters())


class ClassifierFiles(ClassifierConfig):
    """A reward model that is ready to load. Its weights' files are fetched too, since only they may show its head."""

    def __init__(self, key: str, path: str, revision: str | None, trust_remote_code: bool = False) -> None:
        super().__init__(key, path, revision, trust_remote_code)
        with self._explain_errors("weights"):
            self._weights = WeightFiles(self._files.find)
        self._head = self._custom_head_names()
        if self._head:
            self.config.num_labels = len(self._weights[self._head[-1]])
        self.processor, self.no_processor_cause = self._load_processor()

    def _load_processor(self) -> tuple[Processor | None, str]:
        """Returns the model's processor, or None and the cause. That is no error, since a run may have only text."""
        if not takes_images(self.config):
            return None, "it has no vision tower"
        if not any(map(self._files.find, CONFIG_FILES)):
            return None, "its files hold no processor"
        try:
            return Processor.load(self.config, self._files.loading_args() | {"trust_remote_code": self._trusts}, {}), ""
        except Exception as error:  # each family's processor raises what it likes
            return None, f"its processor doesn't load ({first_line(error)})"

    @property
    def has_custom_head(self) -> bool:
        """Whether OpenRLHF or Compose-RL saved the model, with a head that transformers doesn't load."""
        return bool(self._head)

    @property
    def labels_steps(self) -> bool:
        """Whether the model is a process reward model: a token classifier whose second label is a good step."""
        is_by_token = any(name.endswith("ForTokenClassification") for name in self.config.architectures or [])
        return is_by_token and self.config.num_labels == 2

    @property
    def input_format(self) -> dict[str, Any]:
        """How the model's texts were formatted in training. It is empty unless the model was trained here."""
        return dict(self._raw_config.get(INPUT_FORMAT_KEY, {}))

    @property
    def has_statistics(self) -> bool:
        """Whether the configuration holds the mean or deviation by which scores can be standardized."""
        return "std" in self._raw_config or self._is_compose_rl

    @property
    def context_length(self) -> int:
        return min(getattr(self.config, "max_position_embeddings", None) or 1 << 30, self.tokenizer.model_max_length)

    def _custom_head_names(self) -> list[str]:
        """Returns the names of a custom head's matrices, or none for a head that transformers loads.

        Early releases of OpenRLHF say nothing of it in the configuration, so the weights' files are searched too.
        """
        if self._is_compose_rl:
            names = _COMPOSE_RL_HEAD
        elif prefix := self._raw_config.get("value_head_prefix"):
            names = [f"{prefix}.weight"]
        else:
            return ["value_head.weight"] if "value_head.weight" in self._weights else []
        self._expect_none_missing([name for name in names if name not in self._weights])
        return names

    def _expect_none_missing(self, names: Sequence[str]) -> None:
        if names:
            raise UserError(
                f"{self._name} has no weights for {', '.join(sorted(names)[:3])}, which would be random. "
                "Give a trained reward model or classifier."
            )

    def load(self, dtype: torch.dtype, is_standardized: bool) -> "Classifier":
        """Loads the weights into host memory. If `is_standardized`, scores use the model's stored statistics."""
        kind = classifier_class(self.config, self.labels_steps)
        renamed: Any = {"key_mapping": {f"^{_COMPOSE_RL_BODY}": ""}} if self._is_compose_rl else {}
        with self._explain_errors("weights"):
            loaded: Any = kind.from_pretrained(
                **self._files.weight_loading_args(),
                **renamed,
                config=self.config,
                dtype=dtype,
                trust_remote_code=self._trusts,
                output_loading_info=True,
            )
        network, report = loaded
        self._expect_none_missing([name for name in report["missing_keys"] if not self._head or name != "score.weight"])
        if self._head:
            first, *rest = (_linear(self._weights[name].to(dtype)) for name in self._head)
            network.score = nn.Sequential(first, nn.Tanh(), *rest) if rest else first
        shift = self._raw_config.get("bias" if self._is_compose_rl else "mean", 0.0) if is_standardized else 0.0
        scale = self._raw_config.get("std", 1.0) if is_standardized else 1.0
        return Classifier(network.eval(), shift, scale, self.processor)


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear


class ScoreQuery(NamedTuple):
    """Asks for the score of a whole text or, with a `position`, for a decoder's score at that token of it."""

    ids: list[int]
    position: int | None = None
    images: Sequence[Image] = ()  # at least those whose ids are in the text


class Classifier:
    """A loaded reward model, whose scores are shifted by `mean` and divided by `std`."""

    def __init__(self, network: PreTrainedModel, mean: float, std: float, processor: Processor | None) -> None:
        self._processor = processor
        self.network = network
        self._mean = mean
        self._std = std
        # transformers' decoders apply `score` to every token, and its encoders have a `classifier` for one.
        self.scores_every_token = hasattr(network, "score")

    @torch.no_grad()
    def logits(self, queries: Sequence[ScoreQuery], max_tokens: int) -> Tensor:
        """Returns the scores as [queries, labels], in host memory. Queries about the same text share a pass."""
        by_text: dict[tuple[int, ...], list[int]] = {}
        for number, query in enumerate(queries):
            by_text.setdefault(tuple(query.ids), []).append(number)
        rows, numbers = list(map(list, by_text)), list(by_text.values())
        logits = torch.empty(len(queries), self.network.config.num_labels or 1, dtype=torch.float64)
        images = [shown_in(row, queries[own[0]].images) for row, own in zip(rows, numbers, strict=True)]
        for batch, (row_scores, tokens) in self._passes(rows, images, max_tokens):
            for at, row in enumerate(batch):
                for number in numbers[row]:
                    position = queries[number].position
                    logits[number] = row_scores[at] if position is None else tokens[0][at, position]
        return (logits - self._mean) / self._std

    def _passes(
        self, rows: list[list[int]], images: list[list[Image]], max_tokens: int
    ) -> Iterator[tuple[list[int], tuple[Tensor, list[Tensor]]]]:
        """Yields the indices of each pass's rows, with its result.

        A row with images has a pass of its own, since families differ in how they batch pixels. Neighbours with the
        same images, as a group's responses are, have them encoded once.
        """
        for batch in _batches({row: ids for row, ids in enumerate(rows) if not images[row]}, max_tokens):
            yield batch, self._forward([rows[row] for row in batch])
        for shown, group in groupby((row for row in range(len(rows)) if images[row]), images.__getitem__):
            assert self._processor is not None
            device = self.network.device
            pixels = on_device(device, self._processor.inputs([image.open() for image in shown]))
            del pixels["input_ids"]
            with _encoding_once(self.network.base_model):
                for row in group:
                    inputs = with_token_types(pixels, torch.tensor([rows[row]], device=device) < 0)
                    yield [row], self._forward([with_placeholders(rows[row], shown)], **inputs)

    def _forward(self, rows: list[list[int]], **inputs: Any) -> tuple[Tensor, list[Tensor]]:
        """Returns each row's score, and a list that holds every token's scores if the model gives those."""
        # transformers reads a decoder's score at the last token that isn't padding, and the usual padding is the EOS.
        padding = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        self.network.config.pad_token_id = self.network.config.get_text_config().pad_token_id = padding
        longest, device = max(map(len, rows)), self.network.device
        ids = torch.tensor([row + [padding] * (longest - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (longest - len(row)) for row in rows], device=device)
        tokens: list[Tensor] = []
        head: nn.Module = getattr(self.network, "score", nn.Identity())
        forget_position_shift(self.network)
        with head.register_forward_hook(lambda _, __, output: tokens.append(output.cpu())):
            logits = self.network(input_ids=ids, attention_mask=mask, **inputs).logits.cpu()
        return logits, [logits] if logits.ndim == 3 else tokens


@contextmanager
def _encoding_once(body: nn.Module) -> Iterator[None]:
    """Within the block, a model's tower runs only in the first pass, whose features the later ones get."""
    original: Any = getattr(body, "get_image_features", None)
    features: list[Any] = []

    def encode(*arguments: Any, **keywords: Any) -> Any:
        if not features:
            features.append(original(*arguments, **keywords))
        return features[0]

    vars(body)["get_image_features"] = encode
    try:
        yield
    finally:
        del vars(body)["get_image_features"]


def _batches(rows: Mapping[int, list[int]], max_tokens: int) -> Iterator[list[int]]:
    """Groups the indices of rows of similar length: at most 64, so that the padding's id lies within any vocabulary."""
    places = sorted(rows, key=lambda place: -len(rows[place]))
    while places:
        count = max(1, min(64, max_tokens // len(rows[places[0]])))
        yield places[:count]
        places = places[count:]
