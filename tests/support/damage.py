"""Damage to a run's files, and ways to look at them."""

import json

from torch.distributed.checkpoint import FileSystemReader


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def contents(folder):
    """Every file's bytes, but for the lock's, which each run writes anew."""
    return {path: path.read_bytes() for path in files_in(folder) if path.name != ".lock"}


def flipped(content, start, count=1, bits=0xFF):
    return content[:start] + bytes(byte ^ bits for byte in content[start : start + count]) + content[start + count :]


def flip_a_weight(checkpoint, shard="state/__0_0.distcp"):
    """Flips 64 bytes that torch's own index places inside the values of the file's largest weight."""
    path = checkpoint / shard
    places = FileSystemReader(path.parent).read_metadata().storage_data
    own = [place for key, place in places.items() if place.relative_path == path.name and "weight/" in key.fqn]
    largest = max(own, key=lambda place: place.length)
    path.write_bytes(flipped(path.read_bytes(), largest.offset + largest.length // 2, 64, bits=0x01))


def drop_checksums(manifest):
    """Makes a manifest as it was written before there were checksums."""
    content = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({key: content[key] for key in ("format_version", "position", "identity")}))
