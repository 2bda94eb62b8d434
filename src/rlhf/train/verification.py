"""Finds out whether a checkpoint's files are as they were saved, before anything is loaded from them."""

import json
import os
from pathlib import Path

from rlhf.protocols import Ranks
from rlhf.strategies.state import incomplete_file
from rlhf.train import checksums, durable, manifests
from rlhf.train.checksums import Checksums

MANIFEST = "manifest.json"
STATE = "state"
DESCRIPTION = "description"


def find_damage(checkpoint: Path, ranks: Ranks | None = None) -> str | None:
    """Describes the first damaged, truncated or missing file, or returns None if the checkpoint is sound.

    Any other failure to read raises, because it may pass and says nothing about the checkpoint. If `ranks` is given,
    all ranks must call this, and they share the reading.
    """
    damage, saved = _quick_check(checkpoint) if ranks is None else ranks.first(lambda: _quick_check(checkpoint))
    if damage:
        return damage
    found = checksums.of_files(checkpoint, saved, ranks)
    return next((f"{name} doesn't match its checksum" for name in saved if found[name] != saved[name]), None)


def _quick_check(checkpoint: Path) -> tuple[str | None, Checksums]:
    """Returns the damage that shows without reading the tensors, and the checksums that are still to be compared."""
    with durable.reading(checkpoint):
        try:
            if (saved := manifests.checksums_in(checkpoint / MANIFEST)) is None:
                return _damage_without_checksums(checkpoint), {}
            for name, checksum in saved.items():
                if (size := (checkpoint / name).stat().st_size) != checksum["bytes"]:
                    return f"{name} has {size:,} bytes, but was saved with {checksum['bytes']:,}", {}
        except (FileNotFoundError, NotADirectoryError) as error:
            return f"{os.path.relpath(error.filename, checkpoint)} is missing", {}
        except manifests.Damaged as error:
            return f"{MANIFEST} is damaged ({error})", {}
    return None, saved


def _damage_without_checksums(checkpoint: Path) -> str | None:
    """In a checkpoint from before there were checksums, a file can still be seen to be missing or cut short."""
    for folder in [checkpoint / STATE, *checkpoint.glob(f"{STATE}-*/")]:
        if name := incomplete_file(folder):
            return f"{folder.name}/{name} is cut short or damaged"
    for path in sorted({checkpoint / DESCRIPTION / "config.json", *checkpoint.glob(f"{DESCRIPTION}/*.json")}):
        try:
            json.loads(path.read_bytes())
        except ValueError:
            return f"{DESCRIPTION}/{path.name} is cut short or damaged"
    return None
