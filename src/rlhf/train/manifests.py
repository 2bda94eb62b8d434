"""Says where a run stood and which run it was: in a checkpoint, and beside the outputs of one that trains nothing."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlhf.errors import UserError, first_line
from rlhf.train import checksums
from rlhf.train.checksums import Checksums
from rlhf.types import T

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Damaged(Exception):
    """A manifest isn't as it was written."""


def text_of(position: Any, identity: Mapping[str, Any], files: Checksums) -> str:
    """The text of a manifest, which holds the checksums of `files` and one of its own content."""
    content = {"format_version": FORMAT_VERSION, "position": asdict(position), "identity": identity, "files": files}
    return json.dumps(content | {"checksum": checksums.of_text(json.dumps(content))}, indent=1)


def read(path: Path, position: Callable[..., T], fix: str) -> tuple[T, dict[str, Any]]:
    """Returns the position and the identity."""
    try:
        manifest = _verified(path)
        return position(**manifest["position"]), dict(manifest["identity"])
    except (Damaged, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}\n{fix}") from error


def checksums_in(path: Path) -> Checksums | None:
    """Returns None for a manifest that was written before there were checksums."""
    return _verified(path).get("files")


def _verified(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = dict(json.loads(path.read_text(encoding="utf-8")))
        has_checksum = "checksum" in manifest
        if has_checksum and manifest.pop("checksum") != checksums.of_text(json.dumps(manifest)):
            raise Damaged("it doesn't match its own checksum")
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format version {manifest['format_version']}. Upgrade rlhf to read it.")
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(first_line(error)) from error
    # Otherwise damage to the word "checksum" would make the manifest pass for an old one.
    if not has_checksum and manifest.keys() != {"format_version", "position", "identity"}:
        raise Damaged("its keys aren't those of a manifest")
    return manifest


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """A line for each key, to follow a colon."""

    def shown(settings: Mapping[str, Any], key: str) -> str:
        return json.dumps(settings[key], ensure_ascii=False) if key in settings else "unset"

    return "".join(
        f"\n  {key}: {shown(before, key)} -> {shown(after, key)}"
        for key in {**before, **after}
        if shown(before, key) != shown(after, key)
    )


def expect_same_run(saved: Mapping[str, Any], identity: Mapping[str, Any], path: Path, allow_changes: bool) -> None:
    changes = differences(saved, identity)
    if changes and not allow_changes:
        raise UserError(
            f"{path} belongs to a run that differs from this one:{changes}\n"
            "Give a new output_dir to start afresh, or checkpoint.allow_changes=true to resume all the same."
        )
    if changes:
        log.warning("Resuming with changes:%s", changes)
