"""Downloads a model or a data set from ModelScope."""

import os
from functools import cache
from pathlib import Path
from typing import Literal

from rlhf.errors import UserError, first_line, require

MODELSCOPE = "modelscope:"

# What a message calls it, how a failure's message starts, and the files that are of no use.
_KINDS = {
    "model": ("A model", "Can't download the model", ["*.py", "*.pth", "*.gguf", "*.onnx", "*.h5", "*.msgpack"]),
    "dataset": ("A data set", "can't download", ["*.py"]),
}


@cache
def modelscope_folder(location: str, kind: Literal["model", "dataset"], revision: str | None) -> Path:
    """Downloads the repository that `modelscope:NAMESPACE/NAME` names, and returns its local folder."""
    name, (noun, failure, unused) = location.removeprefix(MODELSCOPE), _KINDS[kind]
    require("modelscope_hub", "modelscope", f"{noun} on ModelScope")
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # or it asks a cloud's metadata service
    from modelscope_hub import HubApi

    try:
        return Path(HubApi().download_repo(name, kind, revision=revision, ignore_patterns=unused))
    except Exception as error:  # its own, those of requests and those of the disk
        raise UserError(
            f"{failure} {name} from ModelScope: {first_line(error)}\n"
            "Check its namespace/name and revision. A private one needs MODELSCOPE_API_TOKEN."
        ) from error
