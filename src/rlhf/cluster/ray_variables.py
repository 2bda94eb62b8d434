"""Takes environment variables such as HF_TOKEN and NCCL_DEBUG from the command to the processes that Ray starts.

They travel as an argument of an actor's call, which stays in memory. Ray's own `runtime_env` would write them to its
logs and show them on its dashboard.
"""

import os
from collections.abc import Iterable, Mapping

_PREFIXES = (
    *("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "TOKENIZERS_", "MODELSCOPE_", "WANDB_"),
    *("NCCL_", "RCCL_", "GLOO_", "UCX_", "FI_", "TORCH_", "PYTORCH_", "TRITON_", "CUBLAS_", "VLLM_"),
)
_NAMES = ("RLHF_CACHE_DIR", "DO_NOT_TRACK", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_NODE_SPECIFIC = ("VLLM_HOST_IP",)
_PASSED = "RLHF_RAY_VARIABLES"  # lists them, so that a rank passes the same ones to its engines


def variables_to_pass(more: Iterable[str] = ()) -> dict[str, str]:
    """Returns the command's variables for the libraries that a run uses, and those that `more` names.

    A rank passes on only those that it was given. What it has set itself, such as gloo's interface, fits no other node.
    """
    names = os.environ[_PASSED].split() if _PASSED in os.environ else filter(_is_library_variable, os.environ)
    variables = {name: os.environ[name] for name in (*names, *more) if name in os.environ}
    return variables | {_PASSED: " ".join(variables)}


def _is_library_variable(name: str) -> bool:
    return (name.startswith(_PREFIXES) or name.upper() in _NAMES) and name not in _NODE_SPECIFIC


def adopt_variables(variables: Mapping[str, str]) -> None:
    """Sets the variables that this node hasn't set itself, since a cache or an interface may differ between nodes."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)
