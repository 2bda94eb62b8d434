"""Lets `model.path` be another run's checkpoint, by exporting that into the new run's folder.

The run then depends on its own copy alone, so it resumes even after the other run has deleted the checkpoint.
"""

import logging
from pathlib import Path

from rlhf import durable
from rlhf.errors import UserError
from rlhf.storage.exporting import write_model
from rlhf.storage.manifests import DESCRIPTION, MANIFEST, STATE, find_damage
from rlhf.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_SOURCE = "checkpoint.txt"  # holds the `model.path` that the export was made from


def start_model(path: str, folder: RunFolder, is_dry_run: bool) -> Path | None:
    """Returns the model folder that stands for `path` if that is a checkpoint, and otherwise None.

    A dry run writes nothing. It gets the checkpoint's description, which is the model without its weights.
    """
    checkpoint, source = Path(path).expanduser(), folder.start / _SOURCE
    exported = source.read_text(encoding="utf-8") if source.is_file() else None
    if exported == path and folder.has_begun:
        return folder.start.resolve()
    if not ((checkpoint / MANIFEST).is_file() and (checkpoint / STATE).is_dir()):
        return None
    if folder.start.exists() and exported is None:
        raise UserError(f"output_dir: {folder.start} is no run's, and would be overwritten. Give another folder.")
    if any(folder.checkpoints.glob(f"step-*/{MANIFEST}")):
        raise UserError(
            f"output_dir: {folder.path} holds a run that didn't start from {path}.\n"
            "Give a new output_dir to start from that checkpoint, or the run's own model.path to resume it."
        )
    if damage := find_damage(checkpoint):
        raise UserError(f"model.path: can't start from {path}: {damage}. Give another checkpoint.")
    if is_dry_run:
        return (checkpoint / DESCRIPTION).resolve()
    log.info("Exporting %s to %s.", path, folder.start)
    with folder.locked(), durable.new_folder(folder.start) as draft:
        write_model(checkpoint.resolve(), draft, "fp32")
        (draft / _SOURCE).write_text(path, encoding="utf-8")
    return folder.start.resolve()
