"""Writes and reads manifests, and finds damaged checkpoints by the checksums in them.

A manifest is the JSON file that makes a run resumable: a checkpoint's manifest.json, or the progress.json of a job that
only generates or scores. It holds three things:

- the position, which says how far the run had come;
- the identity, which is the settings and data that must stay the same for a resumed run to be the same run;
- a checksum of each file, and one of the manifest itself. These show accidental damage, not deliberate changes.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from rlhf import durable
from rlhf.errors import UserError, first_line
from rlhf.protocols import Ranks
from rlhf.strategies.state import incomplete_file
from rlhf.types import T

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# The entries of a checkpoint's folder.
MANIFEST = "manifest.json"
STATE = "state"  # the tensors
DESCRIPTION = "description"  # the model's config and tokenizer

_CHUNK_BYTES = 1 << 20
_SHARD = re.compile(r"__(\d+)_\d+\.distcp$")  # torch names each rank's file after that rank


class Checksum(TypedDict):
    """The size and the hash of a file, as a manifest stores them."""

    bytes: int
    xxh3_128: str


Checksums = dict[str, Checksum]  # by the file's path within its folder


class _DamagedManifestError(Exception):
    """A manifest isn't as it was written."""


def text_of(position: Any, identity: Mapping[str, Any], files: Checksums) -> str:
    """Returns the text of a manifest. `position` is a dataclass."""
    fields = {name: value for name, value in asdict(position).items() if value != {}}
    content = {"format_version": FORMAT_VERSION, "position": fields, "identity": identity, "files": files}
    return json.dumps(content | {"checksum": _own_checksum(content)}, indent=1)


def read(path: Path, position_class: Callable[..., T], fix: str) -> tuple[T, dict[str, Any]]:
    """Returns a manifest's position and identity. If the manifest is damaged, the error's message ends with `fix`."""
    try:
        manifest = _read_verified(path)
        return position_class(**manifest["position"]), dict(manifest["identity"])
    except (_DamagedManifestError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}\n{fix}") from error


def checksums_in(path: Path) -> Checksums | None:
    """Returns the checksums that a manifest lists, or None if it was written before there were checksums."""
    return _read_verified(path).get("files")


def _read_verified(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = dict(json.loads(path.read_text(encoding="utf-8")))
        has_checksum = "checksum" in manifest
        if has_checksum and manifest.pop("checksum") != _own_checksum(manifest):
            raise _DamagedManifestError("it doesn't match its own checksum")
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format version {manifest['format_version']}. Upgrade rlhf to read it.")
    except (ValueError, KeyError, TypeError) as error:
        raise _DamagedManifestError(first_line(error)) from error
    # Otherwise damage to the word "checksum" would make the manifest pass for an old one.
    if not has_checksum and manifest.keys() != {"format_version", "position", "identity"}:
        raise _DamagedManifestError("its keys aren't those of a manifest")
    return manifest


def _own_checksum(content: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Lists the keys in which two identities differ, as indented lines that can follow a colon in a message."""

    def shown(settings: Mapping[str, Any], key: str) -> str:
        return json.dumps(settings[key], ensure_ascii=False) if key in settings else "unset"

    return "".join(
        f"\n  {key}: {shown(before, key)} -> {shown(after, key)}"
        for key in {**before, **after}
        if shown(before, key) != shown(after, key)
    )


def expect_same_run(saved: Mapping[str, Any], identity: Mapping[str, Any], path: Path, allow_changes: bool) -> None:
    """Refuses to resume from `path` if it was saved with another identity, or only warns if changes are allowed."""
    changes = differences(saved, identity)
    if changes and not allow_changes:
        raise UserError(
            f"{path} belongs to a run that differs from this one:{changes}\n"
            "Give a new output_dir to start afresh, or checkpoint.allow_changes=true to resume all the same."
        )
    if changes:
        log.warning("Resuming with changes:%s", changes)


class RunningChecksum:
    """The checksum of the start of a file, which can be extended as the file grows without reading it all again."""

    def __init__(self, path: Path) -> None:
        self._path, self._hash, self._bytes = path, xxhash.xxh3_128(), 0

    def up_to(self, size: int) -> Checksum:
        with self._path.open("rb") as file:
            file.seek(self._bytes)
            while chunk := file.read(min(_CHUNK_BYTES, size - self._bytes)):
                self._hash.update(chunk)
                self._bytes += len(chunk)
        return {"bytes": self._bytes, "xxh3_128": self._hash.hexdigest()}


def compute_checksums(folder: Path, names: Iterable[str], ranks: Ranks | None = None) -> Checksums:
    """Hashes the named files of a folder. If `ranks` is given, all ranks must call this, and they share the reading."""
    if ranks is None:
        return {name: _file_checksum(folder / name) for name in names}
    # A rank reads the files that it wrote, since its node may still have them in memory.
    own = [name for name in names if _writing_rank(name) % ranks.size == ranks.index]
    shares = ranks.gather(lambda: compute_checksums(folder, own))
    return dict(sorted(entry for share in shares for entry in share.items()))


def _file_checksum(path: Path) -> Checksum:
    with durable.reading(path):
        return RunningChecksum(path).up_to(path.stat().st_size)


def _writing_rank(name: str) -> int:
    return int(shard[1]) if (shard := _SHARD.search(name)) else 0


def find_damage(checkpoint: Path, ranks: Ranks | None = None) -> str | None:
    """Describes the first damaged, truncated or missing file, or returns None if the checkpoint is sound.

    Any other failure to read raises, because it may pass and says nothing about the checkpoint. If `ranks` is given,
    all ranks must call this, and they share the reading.
    """
    damage, saved = _quick_check(checkpoint) if ranks is None else ranks.first(lambda: _quick_check(checkpoint))
    if damage:
        return damage
    found = compute_checksums(checkpoint, saved, ranks)
    return next((f"{name} doesn't match its checksum" for name in saved if found[name] != saved[name]), None)


def _quick_check(checkpoint: Path) -> tuple[str | None, Checksums]:
    """Returns the damage that shows without reading the tensors, and the checksums that are still to be compared."""
    with durable.reading(checkpoint):
        try:
            if (saved := checksums_in(checkpoint / MANIFEST)) is None:
                return _damage_without_checksums(checkpoint), {}
            for name, checksum in saved.items():
                if (size := (checkpoint / name).stat().st_size) != checksum["bytes"]:
                    return f"{name} has {size:,} bytes, but was saved with {checksum['bytes']:,}", {}
        except (FileNotFoundError, NotADirectoryError) as error:
            return f"{os.path.relpath(error.filename, checkpoint)} is missing", {}
        except _DamagedManifestError as error:
            return f"{MANIFEST} is damaged ({error})", {}
    return None, saved


def _damage_without_checksums(checkpoint: Path) -> str | None:
    """Describes a missing or truncated file in a checkpoint from before there were checksums."""
    for folder in [checkpoint / STATE, *checkpoint.glob(f"{STATE}-*/")]:
        if name := incomplete_file(folder):
            return f"{folder.name}/{name} is cut short or damaged"
    for path in sorted({checkpoint / DESCRIPTION / "config.json", *checkpoint.glob(f"{DESCRIPTION}/*.json")}):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            return f"{DESCRIPTION}/{path.name} is cut short or damaged"
    return None
