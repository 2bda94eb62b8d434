"""Finds a model's files, in a folder, on the Hugging Face Hub or on ModelScope."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

from rlhf.errors import UserError, first_line
from rlhf.models.hub_models import HubModel, hub_model
from rlhf.modelscope import MODELSCOPE, modelscope_folder

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
# transformers finds these files of a tokenizer only in the Hub's own listing.
_FOUND_BY_LISTING = ("additional_chat_templates/", "tekken.json", "tiktoken.model")


@dataclass(frozen=True)
class ModelFiles:
    """Where a model's files are: in a folder, or under a name that is left to transformers to look up."""

    path: str
    revision: str | None

    def loading_args(self) -> dict[str, Any]:
        """Returns the arguments with which `from_pretrained` loads the configuration or the tokenizer."""
        return {"pretrained_model_name_or_path": self.path, "revision": self.revision}

    def weight_loading_args(self) -> dict[str, Any]:
        """Returns the arguments with which `from_pretrained` loads the weights, after downloading any from the Hub."""
        return self.loading_args()

    def as_folder(self, needs_weights: bool) -> tuple[str, str | None]:
        """Returns a path and a revision for a library that would ask the Hub about a name, as peft and vLLM do."""
        return self.path, self.revision

    def code_files(self) -> list[Path]:
        """Returns the model's own Python files, after downloading any from the Hub."""
        config = self.find("config.json")
        return sorted(Path(config).parent.glob("*.py")) if config else []

    def find(self, name: str) -> str | None:
        """Returns the local path of one of the model's files, or None if the model has no such file."""
        return cached_file(
            self.path,
            name,
            revision=self.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )


@dataclass(frozen=True)
class _HubFiles(ModelFiles):
    """The files of one commit on the Hub, which `from_pretrained` reads from the cache without asking the Hub.

    `path` is the Hub name rather than the cached folder, because transformers chooses some tokenizers by that name.
    """

    model: HubModel
    requested_revision: str | None

    def loading_args(self) -> dict[str, Any]:
        commit = self.model.commit
        needs_listing = not commit.failure and any(file.startswith(_FOUND_BY_LISTING) for file in commit.files)
        return super().loading_args() | {"local_files_only": not needs_listing}

    def weight_loading_args(self) -> dict[str, Any]:
        # transformers goes on from an adapter to its base, and a configuration may give the weights another name.
        if self.find("adapter_config.json") or not self.model.fetch_weights():
            return ModelFiles(self.path, self.requested_revision).loading_args()
        # The auto classes look for an adapter with arguments of their own.
        return self.loading_args() | {"local_files_only": True, "adapter_kwargs": {"local_files_only": True}}

    def as_folder(self, needs_weights: bool) -> tuple[str, str | None]:
        if not needs_weights or self.model.fetch_weights():
            return str(self.model.folder), None
        return super().as_folder(needs_weights)

    def code_files(self) -> list[Path]:
        return self.model.fetch_code()

    def find(self, name: str) -> str | None:
        file = self.model.file(name)
        return None if file is None else str(file)


def model_files(path: str, revision: str | None) -> ModelFiles:
    """Finds the files of a folder, a Hub name or a `modelscope:` name. Of a Hub model it downloads all but weights."""
    if path.startswith(MODELSCOPE):  # here and not in `locate`, since an adapter may name its base so
        return ModelFiles(str(modelscope_folder(path, "model", revision)), None)
    if _HUB_NAME.fullmatch(path) and not Path(path).is_dir() and (model := hub_model(path, revision)):
        return _HubFiles(model.name, model.commit.sha, model, revision)
    return ModelFiles(path, revision)


def locate(key: str, path: str, revision: str | None) -> ModelFiles:
    """Finds the files of the model that the user gave as `key.path`, and refuses a path that is no folder."""
    folder = Path(path).expanduser()
    if not folder.is_dir() and (folder.exists() or path.startswith(("/", ".", "~"))):
        raise UserError(f"{key}.path: there is no folder {folder}. Give a model's folder or its Hub name.")
    if (folder / "description/config.json").is_file() and not (folder / "config.json").exists():
        raise UserError(
            f"{key}.path: {folder} is a checkpoint, and a model is needed here. "
            f"Make one with: python -m rlhf.export {shlex.quote(str(folder))} FOLDER"
        )
    return model_files(str(folder.resolve()) if folder.is_dir() else path, revision)


@contextmanager
def explain_load_errors(key: str, path: str, part: str, trust_key: str = "model") -> Iterator[None]:
    """Turns a failure to load a part of a model, such as its "tokenizer", into a message that names the setting.

    `trust_key` is the group of settings whose `trust_remote_code` applies to this model.
    """
    try:
        yield
    except ImportError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(
            f"{key}.path: the {part} of {path} needs a library that is missing: {cause}\nInstall it."
        ) from error
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{key}.path: {path} needs Python code of its own to load its {part}.\n"
                f"Read its .py files, and if you trust them, set {trust_key}.trust_remote_code=true."
            ) from error
        raise UserError(
            f"{key}.path: can't load the {part} of {path}: {first_line(error)}\n"
            "Give a folder written by save_pretrained, or a Hub name (a gated model needs `hf auth login`)."
        ) from error


def code_args(kind: Any, config: Any, trust_remote_code: bool, revision: str | None) -> dict[str, Any]:
    """Returns the arguments with which an auto class's `from_config` takes a model's own code from this revision.

    transformers accepts the revision only when it looks the code up, which it doesn't once the class is registered.
    """
    is_registered = type(config) in kind._model_mapping and not type(config).__module__.startswith("transformers.")
    looks_up = trust_remote_code and kind.__name__ in getattr(config, "auto_map", {}) and not is_registered
    return {"trust_remote_code": trust_remote_code} | ({"code_revision": revision} if looks_up else {})


def load_tokenizer(files: ModelFiles, trust_remote_code: bool, **options: Any) -> Any:
    """Loads a tokenizer. Where its files are missing transformers builds an empty one, which is refused here."""
    tokenizer = AutoTokenizer.from_pretrained(**files.loading_args(), **options, trust_remote_code=trust_remote_code)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError("its files are missing")
    return tokenizer
