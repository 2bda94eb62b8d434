"""Lets `model.path` be another run's checkpoint, by exporting that into the new run's folder.

The run then depends on its own copy alone, so it resumes even after the other run has deleted the checkpoint.
"""

import json
import logging
from pathlib import Path
from typing import NamedTuple

from rlhf import durable
from rlhf.errors import UserError
from rlhf.storage.exporting import write_weights
from rlhf.storage.manifests import DESCRIPTION, MANIFEST, STATE, compute_checksums, find_damage
from rlhf.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_RECORD = "checkpoint.json"  # in the export, to say what it was made from


class StartModel(NamedTuple):
    """A checkpoint that a run starts from, and the model folder that stands for it."""

    path: str  # as the user gave it
    checksum: str  # of its manifest
    folder: Path


def start_model(path: str, folder: RunFolder, is_dry_run: bool) -> StartModel | None:
    """Exports `path` if it is a checkpoint and the run has no export of it yet. For anything else, it returns None.

    A dry run writes nothing. It gets the checkpoint's description, which is the model without its weights.
    """
    checkpoint, record = Path(path).expanduser(), folder.start / _RECORD
    exported = json.loads(record.read_text(encoding="utf-8")) if record.is_file() else None
    is_in_use = folder.has_trained or (exported is not None and folder.progress.exists())
    if is_in_use and exported is not None and Path(exported["path"]) == Path(path):
        return StartModel(exported["path"], exported["checksum"], folder.start.resolve())
    if not ((checkpoint / MANIFEST).is_file() and (checkpoint / STATE).is_dir()):
        return None
    if folder.start.exists() and exported is None:
        raise UserError(f"output_dir: {folder.start} is no run's, and would be overwritten. Give another folder.")
    if is_in_use:
        raise UserError(
            f"output_dir: {folder.path} holds a run that didn't start from {path}.\n"
            "Give a new output_dir to start from that checkpoint, or the run's own model.path to resume it."
        )
    if damage := find_damage(checkpoint := checkpoint.resolve()):
        raise UserError(f"model.path: can't start from {path}: {damage}. Give another checkpoint.")
    checksum = compute_checksums(checkpoint, [MANIFEST])[MANIFEST]["xxh3_128"]
    if is_dry_run:
        return StartModel(path, checksum, checkpoint / DESCRIPTION)
    log.info("Exporting %s to %s.", path, folder.start)
    with folder.locked(), durable.new_folder(folder.start) as draft:
        write_weights(checkpoint, draft)
        (draft / _RECORD).write_text(json.dumps({"path": path, "checksum": checksum}), encoding="utf-8")
    return StartModel(path, checksum, folder.start.resolve())
