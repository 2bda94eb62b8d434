"""Finds a model's files, in a folder, on the Hub or on ModelScope."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from rlhf.errors import UserError, first_line, require

Source = dict[str, Any]  # arguments of `from_pretrained`

_MODELSCOPE = "modelscope:"


def source_of(path: str, revision: str | None) -> Source:
    if path.startswith(_MODELSCOPE):  # here, since an adapter may name its base so
        path, revision = _from_modelscope(path.removeprefix(_MODELSCOPE), revision), None
    return {"pretrained_model_name_or_path": path, "revision": revision}


@cache
def _from_modelscope(name: str, revision: str | None) -> str:
    require("modelscope_hub", "modelscope", "A model on ModelScope")
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # or it asks a cloud's metadata service
    from modelscope_hub import HubApi

    unused = ["*.py", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack"]
    try:
        return str(HubApi().download_repo(name, "model", revision=revision, ignore_patterns=unused))
    except Exception as error:  # its own, those of requests and those of the disk
        raise UserError(
            f"Can't download the model {name} from ModelScope: {first_line(error)}\n"
            "Check its namespace/name and revision. A private one needs MODELSCOPE_API_TOKEN."
        ) from error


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
