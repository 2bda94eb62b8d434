"""Downloads a data set's own files from the Hub, to be read like any others."""

import hashlib
import json
import logging
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from rlhf.data.readers.files import File
from rlhf.data.readers.folders import files_of, pick
from rlhf.errors import UserError

log = logging.getLogger(__name__)


@cache  # so that every pass sees one revision
def hub_files(name: str, subset: str | None, split: str, revision: str | None) -> list[File]:
    import datasets  # slow to import, and files don't need it
    from huggingface_hub import cached_assets_path

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    # Offline, datasets finds only what it has converted itself, so the list of files is kept here.
    key = hashlib.sha256(repr((name, subset, split, revision)).encode()).hexdigest()
    kept = cached_assets_path("rlhf", "data") / f"{key}.json"
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
        if builder.config.data_files:
            draft = kept.with_suffix(f".{os.getpid()}")
            draft.write_text(json.dumps([_download(url) for url in files_of(builder, split, name)]))
            draft.replace(kept)
        elif not kept.exists():
            stored = json.loads(Path(builder.cache_dir, "dataset_info.json").read_bytes())
            if revision or stored["builder_name"] not in ("parquet", "arrow"):  # others have had their types guessed
                raise ConnectionError("the Hub is out of reach, and its files aren't cached")
            converted = [entry["filename"] for entry in pick(builder.as_dataset(), split, name).cache_files]
            return [File(Path(path), f"{name}/{Path(path).name}", path) for path in converted]
    except UserError:
        raise
    except Exception as error:  # datasets, the Hub client and Arrow share no base class
        is_offline = isinstance(error, ConnectionError) or "Couldn't find cache" in str(error)
        if not (is_offline and kept.exists()):
            raise UserError(
                f"can't load {name} as a Hub data set: {' '.join(str(error).splitlines()[:2])}\n"
                "Check its name, subset and revision (a private or gated one needs `hf auth login`), "
                f"or give a file (relative paths start at {Path.cwd()})."
            ) from error
        log.warning("The Hub is out of reach, so %s is read as it was last downloaded.", name)
    return [File(Path(path), f"{name}/{inner}", path) for path, inner in json.loads(kept.read_text())]


def _download(url: str) -> tuple[str, str]:
    """A path that holds the commit, and the file's name in its repository."""
    from huggingface_hub import HfFileSystem, hf_hub_download

    if not url.startswith("hf://datasets/"):
        raise ValueError(f"its card points outside the Hub, at {url}")
    file: Any = HfFileSystem().resolve_path(url)
    return hf_hub_download(file.repo_id, file.path, repo_type="dataset", revision=file.revision), file.path
