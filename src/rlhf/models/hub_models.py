"""Puts the files of a model on the Hub into the local cache, from where transformers, peft and vLLM then read them."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode
from huggingface_hub.errors import RevisionNotFoundError

from rlhf.errors import UserError
from rlhf.hub import ANSWERS, Commit, cache_folder, describe_failure, download_lock, is_outage, request_commit

_CONFIGURATION_AND_TOKENIZER = re.compile(
    r"(\w+_)?config\.json|[^/]*(token|vocab|merges|tekken|chat_template)[^/]*\.(json|txt)"
    r"|[^/]*\.(model|spm|codes|tiktoken)|(additional_chat_templates/)?[^/]*\.jinja"
)
# In the order in which transformers and peft look for them.
_WEIGHTS = [
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
]


@dataclass(frozen=True)
class HubModel:
    """A model on the Hub at one commit. It holds no path, so it also works on a node that has another cache."""

    name: str
    commit: Commit

    @property
    def folder(self) -> Path:
        return cache_folder("model", self.name) / "snapshots" / self.commit.sha

    def fetch_all_but_weights(self) -> None:
        self._fetch(filter(_CONFIGURATION_AND_TOKENIZER.fullmatch, self.commit.files))

    def fetch_code(self) -> list[Path]:
        """Downloads the model's own Python files, and returns their paths."""
        names = sorted(name for name in self.commit.files if name.endswith(".py") and "/" not in name)
        self._fetch(names)
        return [self.folder / name for name in names]

    def fetch_weights(self) -> bool:
        """Downloads the weights, and returns whether the model has any under one of the usual names."""
        self.fetch_all_but_weights()
        file = next(filter(None, map(self.file, _WEIGHTS)), None)
        if file is not None and file.name.endswith(".index.json"):
            self._fetch(_shards(file))
        return file is not None

    def file(self, name: str) -> Path | None:
        """Downloads a file unless it is cached. Returns None if the model has no such file."""
        is_weights = name in _WEIGHTS or name.endswith((".safetensors", ".bin"))
        if name not in (self._files_with_weights if is_weights else self.commit.files):
            return None
        self._fetch([name])
        return self.folder / name

    @cached_property
    def _files_with_weights(self) -> frozenset[str]:
        """The commit's files, including its weights.

        A commit that was taken from the cache lists only the cached files, and a dry run caches no weights.
        """
        files = self.commit.files
        if self.commit.failure is None:
            return files
        if (first := next(filter(files.__contains__, _WEIGHTS), None)) is None:
            with _explain_download_errors(self.name):
                return request_commit("model", self.name, self.commit.sha, retries=True).files
        if first.endswith(".index.json"):
            self._fetch([first])
            return files | _shards(self.folder / first)
        return files

    def _fetch(self, names: Iterable[str]) -> None:
        if missing := sorted(name for name in names if not (self.folder / name).exists()):
            with _explain_download_errors(self.name), download_lock("model", self.name):
                for name in missing:
                    hf_hub_download(self.name, name, revision=self.commit.sha)


def hub_model(name: str, revision: str | None) -> HubModel | None:
    """Finds a model's commit and fetches its configuration and tokenizer.

    Returns None if the Hub denies knowing the model and none of it is cached. transformers then has its own try, which
    explains a wrong name, and works with a mirror that serves only files.
    """
    commit = ANSWERS.get(("model", name, revision), partial(_resolve, name, revision))
    if commit is None:
        return None
    model = HubModel(name, commit)
    model.fetch_all_but_weights()
    return model


def _resolve(name: str, revision: str | None) -> Commit | None:
    """Asks the Hub which commit a revision stands for, and falls back to the commit in the cache.

    Any failure leads to the cache, as in the Hub's own client, so a gated model works on a node that has no token.
    """
    ref = cache_folder("model", name) / "refs" / (revision or "main")
    sha = ref.read_text().strip() if ref.is_file() else revision or "main"
    snapshot = HubModel(name, Commit(sha)).folder
    cached = frozenset(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
    try:
        commit = request_commit("model", name, revision, retries=not cached)
        HubModel(name, commit).fetch_all_but_weights()
    except RevisionNotFoundError:
        return None
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        if cached:
            return Commit(sha, cached, describe_failure(error))
        if isinstance(error, UserError):
            raise
        if is_offline_mode() or not is_outage(error):
            return None
        raise _not_cached(name, error) from error
    if commit.sha != sha:
        _write_ref(ref, commit.sha)
    return commit


def _write_ref(ref: Path, sha: str) -> None:
    """Records which commit a branch stands for, which the Hub's client doesn't do when it is given the commit."""
    with suppress(OSError):  # a cache may be read-only
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f"{ref.name}.{secrets.token_hex(4)}.tmp")
        draft.write_text(sha)
        draft.replace(ref)


def _shards(index: Path) -> frozenset[str]:
    return frozenset(json.loads(index.read_bytes())["weight_map"].values())


@contextmanager
def _explain_download_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _not_cached(name, error) from error


def _not_cached(name: str, error: BaseException) -> UserError:
    return UserError(
        f"Can't download {name} from the Hub ({describe_failure(error)}), and the cache in "
        f"{cache_folder('model', name).parent} lacks files of it.\n"
        "Try again later, or give a model's folder. `hf auth login` raises the rate limit, and a gated model needs it."
    )
