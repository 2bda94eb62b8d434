"""Loads and saves models in the layout of transformers."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import Field
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from rlhf.errors import UserError, first_line
from rlhf.models.language_model import LanguageModel, Paths
from rlhf.models.probe import choose_paths, choose_recomputation
from rlhf.settings import Settings

log = logging.getLogger(__name__)


class ModelSettings(Settings):
    path: str = Field(min_length=1)
    revision: str | None
    gradient_checkpointing: bool | Literal["auto", "selective"]


class Pretrained:
    """A model's configuration and tokenizer, which are quick to get. Its weights load only when asked for."""

    def __init__(self, settings: ModelSettings, key: str = "model") -> None:
        self.settings = settings
        self._key = key
        folder = Path(settings.path).expanduser()
        if not folder.is_dir() and (folder.exists() or settings.path.startswith(("/", ".", "~"))):
            raise UserError(f"{key}.path: there is no folder {folder}. Give a model's folder or its Hub name.")
        self._source: dict[str, Any] = {
            "pretrained_model_name_or_path": str(folder) if folder.is_dir() else settings.path,
            "revision": settings.revision,
        }
        with self._explained("configuration"):
            self.config = AutoConfig.from_pretrained(**self._source, trust_remote_code=False)
        if type(self.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UserError(f"{key}.path: {settings.path} is a {self.config.model_type}, not a causal language model.")
        with self._explained("tokenizer"):
            self.tokenizer = AutoTokenizer.from_pretrained(**self._source, trust_remote_code=False)
            if not self.tokenizer.encode("a", add_special_tokens=False):
                raise ValueError("its files are missing")

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(
                f"{self._key}.path: can't load the {part} of {self.settings.path}: {first_line(error)}\n"
                "Give a folder written by save_pretrained, or a Hub name (a gated model needs `hf auth login`)."
            ) from error

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    def eos_token_ids(self) -> list[int]:
        """Every id that the model's files say ends a reply."""
        holders = [self.tokenizer, self.config.get_text_config()]
        with self._explained("generation settings"):
            if cached_file(
                self._source["pretrained_model_name_or_path"],
                transformers.utils.GENERATION_CONFIG_NAME,
                revision=self.settings.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            ):
                holders.append(
                    GenerationConfig.from_pretrained(
                        self._source["pretrained_model_name_or_path"], revision=self.settings.revision or "main"
                    )
                )
        stated = [getattr(holder, "eos_token_id", None) for holder in holders]
        return sorted({i for ids in stated if ids is not None for i in ([ids] if isinstance(ids, int) else ids)})

    def load(self, device: torch.device, compute_dtype: torch.dtype) -> LanguageModel:
        # The default attention of older transformers releases silently leaves a soft cap out.
        is_capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None) is not None
        with self._explained("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                **self._source,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                attn_implementation="eager" if is_capped else None,
            )
        network, report = loaded
        if missing := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
            raise UserError(
                f"{self._key}.path: {self.settings.path} has no weights of the configured size for "
                f"{', '.join(missing[:3])}{' and more' if missing[3:] else ''}, which would be random. "
                "Give a whole causal language model."
            )
        network.to(device)
        model = LanguageModel(network, choose_paths(network), compute_dtype)
        log.info(
            "Loaded %s on %s: %s attention, %s head, %s compute.",
            self.settings.path,
            device,
            "packed" if model.paths.packed_attention else "plain",
            "plain" if model.paths.fused_head is None else "fused",
            str(compute_dtype).removeprefix("torch."),
        )
        choose_recomputation(model, self.settings.gradient_checkpointing)
        return model

    def describe(self, eos_token_ids: list[int], folder: Path) -> None:
        """Writes every file of a trained model but its weights."""
        self.config.save_pretrained(folder)
        self._generation_config(eos_token_ids).save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def export(self, model: LanguageModel, eos_token_ids: list[int], folder: Path) -> None:
        model.network.generation_config = self._generation_config(eos_token_ids)
        model.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _generation_config(self, eos_token_ids: list[int]) -> GenerationConfig:
        """Of the original generation settings only the special ids are kept: the rest played no part in training."""
        return GenerationConfig(
            eos_token_id=eos_token_ids or None,
            bos_token_id=self.tokenizer.bos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
        )


def assemble(description: Path, fill: Callable[[LanguageModel], None], folder: Path) -> None:
    """Writes a whole model, from the files of `Pretrained.describe` and a function that fills in its weights."""
    config = AutoConfig.from_pretrained(description, trust_remote_code=False)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    network.to_empty(device="cpu").tie_weights()
    fill(LanguageModel(network, Paths(packed_attention=False, fused_head=None)))
    shutil.copytree(description, folder, dirs_exist_ok=True)
    network.generation_config = GenerationConfig.from_pretrained(description)
    network.save_pretrained(folder)
