"""Finds a model's files, in a folder, on the Hub or on ModelScope."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from rlhf.errors import UserError, first_line
from rlhf.modelscope import MODELSCOPE, modelscope_folder

Source = dict[str, Any]  # arguments of `from_pretrained`


def source_of(path: str, revision: str | None) -> Source:
    if path.startswith(MODELSCOPE):  # here, since an adapter may name its base so
        path, revision = str(modelscope_folder(path, "model", revision)), None
    return {"pretrained_model_name_or_path": path, "revision": revision}


def locate(key: str, path: str, revision: str | None) -> Source:
    folder = Path(path).expanduser()
    if not folder.is_dir() and (folder.exists() or path.startswith(("/", ".", "~"))):
        raise UserError(f"{key}.path: there is no folder {folder}. Give a model's folder or its Hub name.")
    return source_of(str(folder.resolve()) if folder.is_dir() else path, revision)


def find_file(source: Source, name: str) -> str | None:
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
