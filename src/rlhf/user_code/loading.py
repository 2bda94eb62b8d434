"""Imports what a setting such as `file.py:name` or `package.module:name` points at."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UserError, did_you_mean, missing_file, user_code_error


def load_callable(key: str, path: str, noun: str = "function") -> Callable[..., Any]:
    """Returns the function or class at `path`. Errors name the setting `key`, and call what is missing a `noun`."""
    location, _, name = path.rpartition(":")
    if not location or not name.isidentifier():
        raise UserError(f"{key}: {path} names no {noun}. Write it as file.py:name or package.module:name.")
    is_file = location.endswith(".py") or "/" in location
    if is_file and not Path(location).expanduser().is_file():
        raise missing_file(key, Path(location).expanduser())
    try:
        file = Path(location).expanduser().resolve()
        module = _import_file(file, file.read_bytes()) if is_file else importlib.import_module(location)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}."):
            raise UserError(
                f"{key}: there is no module {location}. Install it, or give a file as file.py:{name}."
            ) from error
        raise user_code_error(f"{key}: importing {location} failed", error) from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        raise UserError(f"{key}: {location} has no {noun} {name}.{did_you_mean(name, vars(module).keys() - {name})}")
    return function


def forget_user_code() -> None:
    """Forgets the imported files, so that each job of a sweep starts with their globals fresh."""
    _import_file.cache_clear()


@functools.cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Imports a file once for each `source` that it has, so that the functions of a file share its globals."""
    # The folder goes last, so that the file can import its neighbours but none of them hides a library.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = f"user_code_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
