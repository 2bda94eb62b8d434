"""Where rlhf keeps what it can make again, such as tokenised data and compiled kernels."""

import os
from pathlib import Path


def default_cache_folder() -> Path:
    """Returns `$RLHF_CACHE_DIR`, or else `~/.cache/rlhf`."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlhf")
    return Path(os.environ.get("RLHF_CACHE_DIR") or usual).expanduser()
