"""Randomness is a function of where it is used, never of what was drawn before, so resuming keeps the same run."""

import hashlib


def derive_seed(*place: int | str) -> int:
    """A seed below 2**63."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest()) >> 1
