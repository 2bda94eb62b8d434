"""Turns a checkpoint into a model that transformers loads: python -m rlhf.export CHECKPOINT FOLDER"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlhf.errors import UserError
from rlhf.messages import exit_status


def export(checkpoint: Path, folder: Path) -> None:
    # These import torch, which --help shouldn't wait for.
    import transformers

    from rlhf.train import durable
    from rlhf.train.checkpoints import read_manifest
    from rlhf.train.exporting import write_model

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    read_manifest(checkpoint)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} exists already. Give a new or empty folder.")
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(durable.PARTIAL, f"{folder.name}.", folder.parent) as scratch:
        write_model(checkpoint, draft := durable.draft_of(Path(scratch, "model")))
        durable.publish(draft, folder)
    print(f"The model is in {folder}.")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m rlhf.export", description="Turns a checkpoint into a model folder.")
    parser.add_argument("checkpoint", type=Path, help="such as RUN/checkpoints/step-100")
    parser.add_argument("folder", type=Path, help="where the model goes; it must be new or empty")
    options = parser.parse_args(arguments)
    return exit_status(lambda: export(options.checkpoint.expanduser(), options.folder.expanduser()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
