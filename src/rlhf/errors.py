"""Errors that the user can mend. The command line shows them without our traceback."""

import difflib
import importlib.util
import signal
import traceback
from collections.abc import Iterable
from pathlib import Path


class UserError(Exception):
    """Its message names the cause and the fix."""


class GradientOverflow(Exception):
    """A gradient has overflowed fp16, and the update is to be computed again with a smaller loss scale."""


class WorkerLostError(UserError):
    """A process that worked for a rank has died or is past use."""


class WorkerDiedError(WorkerLostError):
    """A process that worked for a rank no longer exists."""


class JobFailed(Exception):
    """Tells Hydra that a job of a sweep has failed. The job has shown the cause, perhaps in another process."""

    def __init__(self, folder: str, cause: str) -> None:
        super().__init__(folder, cause)
        self.folder, self.cause = folder, cause

    def __str__(self) -> str:
        return f"The job in {self.folder} failed. {self.cause}".strip()


class Stopped(BaseException):
    """A signal asked the run to end. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, cause: signal.Signals) -> None:
        super().__init__(f"Stopped by {cause.name}.")
        self.exit_status = 128 + cause


class AlreadyReportedError(BaseException):
    """The run has ended early, and the cause is shown already, perhaps by another rank."""

    def __init__(self, exit_status: int = 1) -> None:
        super().__init__()
        self.exit_status = exit_status


class Killed(AlreadyReportedError):
    """A rank was killed, so the same command may get further."""


def user_code_error(what: str, error: BaseException) -> UserError:
    """Reports an exception that came out of the user's own code, from their first frame on."""
    frames = error.__traceback__
    while frames is not None and _is_plumbing(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    return UserError(f"{what}:\n" + "".join(traceback.format_exception(type(error), error, frames)).rstrip())


def _is_plumbing(module: str) -> bool:
    callers = {"rlhf", "torch", "asyncio", "contextlib", "importlib", "_frozen_importlib", "runpy"}
    return module.partition(".")[0] in callers


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(package: str, extra: str, needed_by: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(
            f"{needed_by} needs {package}. In the checkout: pip install -c constraints.txt -e '.[{extra}]'. "
            f"If you installed from a wheel or a URL: pip install 'rlhf-trainer[{extra}]'"
        )


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""

    def likeness(name: str) -> tuple[float, float]:
        """Of names that match equally well, the one with the same letters wins: `gpro` means grpo, not gspo."""
        match = difflib.SequenceMatcher(None, name, typed)
        return match.ratio(), match.quick_ratio()

    close = difflib.get_close_matches(typed, list(known), n=5)
    return f" Did you mean {max(close, key=likeness)}?" if close else ""


def missing_file(key: str, path: Path) -> UserError:
    neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    close = [other for other in neighbours if difflib.get_close_matches(path.name, [Path(other).name], cutoff=0.8)]
    hint = did_you_mean(str(path), close) or f" Relative paths start at {Path.cwd()}."
    return UserError(f"{key}: there is no file {path}.{hint}")
