"""Gives files to the images that have none."""

from pathlib import Path
from uuid import uuid4

from rlhf.images.image import Image


def store_image(image: Image, folder: Path) -> Path:
    """Writes an image's bytes to a file that is named by their hash, unless it is there, and returns its path."""
    path, data = folder.absolute() / image.digest[:2] / image.digest, image.read()
    if not (path.is_file() and path.read_bytes() == data):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{uuid4().hex}")).write_bytes(data)
        draft.replace(path)
    return path
