"""Finds a model's files, in a folder, on the Hub or on ModelScope."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from rlhf.errors import UserError, first_line
from rlhf.models.hub_models import HubModel, hub_model
from rlhf.modelscope import MODELSCOPE, modelscope_folder

Source = dict[str, Any]  # arguments of `from_pretrained`

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
# transformers finds these files of a tokenizer only in the Hub's own listing.
_FOUND_BY_LISTING = ("additional_chat_templates/", "tekken.json", "tiktoken.model")


class _HubSource(dict[str, Any]):
    """Arguments with which `from_pretrained` reads one commit from the cache, and asks the Hub nothing.

    They keep the Hub name rather than the cached folder, because transformers chooses some tokenizers by that name.
    """

    def __init__(self, model: HubModel, given_revision: str | None) -> None:
        needs_listing = not model.commit.failure and any(f.startswith(_FOUND_BY_LISTING) for f in model.commit.files)
        super().__init__(
            pretrained_model_name_or_path=model.name, revision=model.commit.sha, local_files_only=not needs_listing
        )
        self.model, self.given_revision = model, given_revision


def source_of(path: str, revision: str | None) -> Source:
    if path.startswith(MODELSCOPE):  # here, since an adapter may name its base so
        path, revision = str(modelscope_folder(path, "model", revision)), None
    elif _HUB_NAME.fullmatch(path) and not Path(path).is_dir() and (model := hub_model(path, revision)):
        return _HubSource(model, revision)
    return {"pretrained_model_name_or_path": path, "revision": revision}


def locate(key: str, path: str, revision: str | None) -> Source:
    folder = Path(path).expanduser()
    if not folder.is_dir() and (folder.exists() or path.startswith(("/", ".", "~"))):
        raise UserError(f"{key}.path: there is no folder {folder}. Give a model's folder or its Hub name.")
    return source_of(str(folder.resolve()) if folder.is_dir() else path, revision)


def with_weights(source: Source) -> Source:
    """Downloads a model's weights, which nothing else here does, and returns the arguments that load them."""
    if not isinstance(source, _HubSource):
        return source
    # transformers goes on from an adapter to its base, and a configuration may give the weights another name.
    if find_file(source, "adapter_config.json") or not source.model.fetch_weights():
        return {"pretrained_model_name_or_path": source.model.name, "revision": source.given_revision}
    # The auto classes look for an adapter with arguments of their own.
    return source | {"local_files_only": True, "adapter_kwargs": {"local_files_only": True}}


def as_folder(source: Source, needs_weights: bool) -> tuple[str, str | None]:
    """Returns a path and a revision for a library that would ask the Hub about a name, as peft and vLLM do."""
    if isinstance(source, _HubSource) and (not needs_weights or source.model.fetch_weights()):
        return str(source.model.folder), None
    return source["pretrained_model_name_or_path"], source["revision"]


def find_file(source: Source, name: str) -> str | None:
    if isinstance(source, _HubSource):
        file = source.model.file(name)
        return None if file is None else str(file)
    return cached_file(
        source["pretrained_model_name_or_path"],
        name,
        revision=source["revision"],
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


@contextmanager
def explained(key: str, path: str, part: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"{key}.path: can't load the {part} of {path}: {first_line(error)}\n"
            "Give a folder written by save_pretrained, or a Hub name (a gated model needs `hf auth login`)."
        ) from error
