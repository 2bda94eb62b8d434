"""Downloads a data set's own files from the Hub, to be read like any others."""

import hashlib
import json
import os
import re
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfFileSystem, cached_assets_path, hf_hub_download
from huggingface_hub.errors import RevisionNotFoundError

from rlhf.data.readers.files import File
from rlhf.data.readers.folders import builder_files, choose_split
from rlhf.errors import UserError
from rlhf.hub import ANSWERS, Commit, describe_failure, download_lock, is_outage, request_commit

_COMMIT_IN_A_PATH = re.compile(r"/snapshots/([0-9a-f]{40})/")


def hub_files(name: str, subset: str | None, split: str, revision: str | None) -> list[File]:
    """Returns the local files of one split of a Hub data set, downloading those that aren't cached."""
    # Offline, datasets finds only what it has converted itself, so a split's list of files is kept here.
    key = hashlib.sha256(repr((name, subset, split, revision)).encode()).hexdigest()
    record = cached_assets_path("rlhf", "data") / f"{key}.json"
    commit = ANSWERS.get(("dataset", name, revision), partial(_resolve, name, revision, record))
    return _files_at(name, subset, split, revision, commit and commit.sha, record)


def _resolve(name: str, revision: str | None, record: Path) -> Commit | None:
    """Returns the commit of a revision, from the Hub or else from the last download.

    It returns None if neither has one. `datasets` then makes its own attempt, and its error explains the failure.
    """
    try:
        return Commit(request_commit("dataset", name, revision, retries=False).sha)
    except RevisionNotFoundError:
        return None
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        sha = _recorded_commit(name, record)
        return None if sha is None else Commit(sha, failure=describe_failure(error))


def _recorded(name: str, record: Path) -> list[File]:
    """Returns the files that were last downloaded, or none if any has been deleted since."""
    pairs = json.loads(record.read_text()) if record.exists() else []
    files = [File(Path(path), f"{name}/{inner}", path) for path, inner in pairs]
    return files if all(file.path.exists() for file in files) else []


def _recorded_commit(name: str, record: Path) -> str | None:
    files = _recorded(name, record)
    found = _COMMIT_IN_A_PATH.search(files[0].path.as_posix()) if files else None
    return found[1] if found else None


@cache  # so that every pass over the rows sees the same files
def _files_at(
    name: str, subset: str | None, split: str, revision: str | None, sha: str | None, record: Path
) -> list[File]:
    """Returns the split's files at the commit `sha`, or those of an earlier download if the Hub is down."""
    if sha is not None and sha == _recorded_commit(name, record):
        return _recorded(name, record)
    import datasets  # slow to import, and cached files don't need it

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        with download_lock("dataset", name):
            if sha is not None and sha == _recorded_commit(name, record):  # another rank was first
                return _recorded(name, record)
            builder = datasets.load_dataset_builder(name, subset, revision=sha or revision)
            if builder.config.data_files:
                draft = record.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps([_download(url) for url in builder_files(builder, split, name)]))
                draft.replace(record)
                return _recorded(name, record)
        # datasets couldn't reach the Hub, and has found a copy that it converted earlier.
        stored = json.loads(Path(builder.cache_dir, "dataset_info.json").read_bytes())
        has_true_types = stored["builder_name"] in ("parquet", "arrow")  # others have had their types guessed
        if revision or not has_true_types or _recorded(name, record):
            raise ConnectionError("the Hub is out of reach, and its files aren't cached")
        converted = [entry["filename"] for entry in choose_split(builder.as_dataset(), split, name).cache_files]
        ANSWERS.report_fallback(name, "it is out of reach")
        return [File(Path(path), f"{name}/{Path(path).name}", path) for path in converted]
    except UserError:
        raise
    except Exception as error:  # datasets, the Hub client and Arrow share no base class
        if sha is not None and is_outage(error) and (earlier := _recorded(name, record)):
            ANSWERS.report_fallback(name, describe_failure(error))
            return earlier
        raise UserError(
            f"can't load {name} as a Hub data set: {' '.join(str(error).splitlines()[:2])}\n"
            + (
                f"The Hub failed ({describe_failure(error)}). Try again later; `hf auth login` raises the rate limit."
                if is_outage(error)
                else "Check its name, subset and revision (a private or gated one needs `hf auth login`)."
            )
            + f" Or give a file (relative paths start at {Path.cwd()})."
        ) from error


def _download(url: str) -> tuple[str, str]:
    """Downloads one file, and returns its local path, which includes the commit, and its name in the repository."""
    if not url.startswith("hf://datasets/"):
        raise ValueError(f"its card points outside the Hub, at {url}")
    file: Any = HfFileSystem().resolve_path(url)
    return hf_hub_download(file.repo_id, file.path, repo_type="dataset", revision=file.revision), file.path
