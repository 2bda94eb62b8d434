"""Asks the Hugging Face Hub each question once for a whole run, so that all its processes use the same commits."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]
from torch.distributed import Store

from rlhf.errors import first_line

log = logging.getLogger(__name__)

RepoType = Literal["model", "dataset"]
Question = tuple[RepoType, str, str | None]  # with a repository's name and a revision

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Commit:
    """The commit that a revision stands for. With a `failure`, the Hub gave no answer, and it is the cache's."""

    sha: str
    files: frozenset[str] = frozenset()
    failure: str | None = None


class HubAnswers:
    """The commits that the Hub has given this run, so that no rank asks again or gets a newer one.

    The first rank that needs a commit asks for it, and tells the others through torch.distributed's `store`.
    """

    def __init__(self) -> None:
        self.start_run()

    def start_run(self, store: Store | None = None) -> None:
        """Forgets the last run's answers. `store` connects the ranks, and is None for a single process."""
        self.known: dict[Question, Commit | None] = {}
        self._store = store
        self._has_warned = False

    def adopt(self, known: Mapping[Question, Commit | None]) -> None:
        """Takes over a rank's answers in a process that the rank has started. The rank has given any warning."""
        self.known.update(known)

    def get(self, question: Question, ask: Callable[[], Commit | None]) -> Commit | None:
        """Returns the known answer to a question, calling `ask` on one rank if there is none yet."""
        if question not in self.known:
            repo_type, name, _ = question
            self.known[question] = commit = self._from_any_rank(repr(question), ask)
            if commit is not None:
                self.known.setdefault((repo_type, name, commit.sha), commit)
                if commit.failure is not None:
                    self.report_fallback(name, commit.failure)
        return self.known[question]

    def report_fallback(self, name: str, failure: str) -> None:
        """Logs that a cached copy is used because the Hub failed. Only a run's first such message is a warning."""
        if self._has_warned or huggingface_hub.is_offline_mode():
            log.info("%s is read from the cache, as it was last downloaded.", name)
        else:
            log.warning("The Hub failed (%s), so %s is read from the cache, as it was last downloaded.", failure, name)
        self._has_warned = True

    def _from_any_rank(self, key: str, ask: Callable[[], Commit | None]) -> Commit | None:
        """Calls `ask` on the first rank to get here, and returns its answer on every rank.

        An error is raised only on the rank that asks. The others wait until that failure interrupts them.
        """
        if self._store is None:
            return ask()
        if self._store.add(f"{key}/askers", 1) == 1:
            self._store.set(key, pickle.dumps(ask()))  # type: ignore[arg-type]
        while not self._store.check([key]):  # `get` would hold signals off, and time out during a long download
            time.sleep(_POLL_SECONDS)
        commit: Commit | None = pickle.loads(self._store.get(key))
        return commit


ANSWERS = HubAnswers()


def request_commit(repo_type: RepoType, name: str, revision: str | None, retries: bool) -> Commit:
    """Asks for a revision's commit and its files, in one request. With `retries`, it waits out a rate limit."""
    url = f"{constants.ENDPOINT}/api/{repo_type}s/{name}/revision/{quote(revision or 'main', safe='')}"
    options: dict[str, Any] = {"headers": build_hf_headers(), "timeout": constants.HF_HUB_ETAG_TIMEOUT}
    response = http_backoff("GET", url, **options) if retries else huggingface_hub.get_session().get(url, **options)
    hf_raise_for_status(response)
    described = response.json()
    return Commit(described["sha"], frozenset(file["rfilename"] for file in described.get("siblings", [])))


def is_outage(error: BaseException) -> bool:
    """Tells whether an error, or one that led to it, is a rate limit, a server's error or a failure to connect."""
    if (status := _status(error)) is not None:
        return status in (408, 429) or status >= 500
    # huggingface_hub has changed its HTTP library between releases, and each has a class of this name.
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return not kinds.isdisjoint({"TransportError", "ConnectionError"})


def describe_failure(error: BaseException) -> str:
    """Returns a few words on why a request failed, such as "HTTP 429"."""
    status = _status(error)
    return first_line(_causes(error)[-1]) if status is None else f"HTTP {status}"


def _causes(error: BaseException) -> list[BaseException]:
    """Returns an error and all that led to it, even those hidden by `raise ... from None`, as `datasets` does."""
    causes = [error]
    while (earlier := causes[-1].__cause__ or causes[-1].__context__) is not None and earlier not in causes:
        causes.append(earlier)
    return causes


def _status(error: BaseException) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def cache_folder(repo_type: RepoType, name: str) -> Path:
    """Returns the folder in which huggingface_hub caches a repository."""
    return Path(constants.HF_HUB_CACHE, f"{repo_type}s--{name.replace('/', '--')}")


@contextmanager
def download_lock(repo_type: RepoType, name: str) -> Iterator[None]:
    """Lets one process at a time download a repository. The others then find its files cached, and ask nothing."""
    folder = cache_folder(repo_type, name)
    with FileLock(folder.parent / ".locks" / folder.name / "rlhf.lock"):
        yield
