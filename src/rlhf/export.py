"""Turns a checkpoint into a model that transformers loads: python -m rlhf.export CHECKPOINT FOLDER"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlhf.errors import UserError
from rlhf.process_log import exit_status

log = logging.getLogger("rlhf")


def export(checkpoint: Path, folder: Path, ignore_checksums: bool = False) -> None:
    """Checks a checkpoint for damage, and writes its model to a folder that is new or empty."""
    # These import torch, which --help shouldn't wait for.
    import transformers

    from rlhf import durable
    from rlhf.storage.exporting import write_model
    from rlhf.storage.manifests import MANIFEST, find_damage

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if not (checkpoint / MANIFEST).is_file():
        raise UserError(f"{checkpoint} is no checkpoint: it has no {MANIFEST}. Give a run's checkpoints/step-N.")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} exists already. Give a new or empty folder.")
    if damage := find_damage(checkpoint):
        if not ignore_checksums:
            raise UserError(
                f"Can't export {checkpoint}: {damage}.\n"
                "Give another checkpoint or, if you changed that file yourself, add --ignore-checksums."
            )
        log.warning("Exporting %s although %s.", checkpoint, damage)
    folder = folder.resolve()
    with durable.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(durable.PARTIAL, f"{folder.name}.", folder.parent) as scratch:
            write_model(checkpoint, draft := durable.draft_of(Path(scratch, "model")))
            durable.publish(draft, folder)
    print(f"The model is in {folder}.")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m rlhf.export", description="Turns a checkpoint into a model folder.")
    parser.add_argument("checkpoint", type=Path, help="such as RUN/checkpoints/step-100")
    parser.add_argument("folder", type=Path, help="where the model goes; it must be new or empty")
    parser.add_argument("--ignore-checksums", action="store_true", help="export a checkpoint whose files have changed")
    options = parser.parse_args(arguments)
    checkpoint, folder = options.checkpoint.expanduser(), options.folder.expanduser()
    return exit_status(lambda: export(checkpoint, folder, options.ignore_checksums))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
