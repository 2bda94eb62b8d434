"""`hub.repo` pushes the trained model to the Hugging Face Hub, with a card that gives the run's recipe."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCardData
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from pydantic import field_validator

from rlhf.errors import UserError, first_line
from rlhf.hub import describe_failure, is_outage
from rlhf.redaction import printable, redacted_settings
from rlhf.reporting.runs import Run
from rlhf.settings import Settings
from rlhf.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_CARD = "README.md"
_WEIGHTS = re.compile(
    r"(ema/)?(pytorch_|adapter_)?model[-\dof]*\.(safetensors|bin)(\.index\.json)?|adapter_config\.json"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)
_NOT_IN_A_CELL = re.compile(r"[`|\s]")
_OF_THIS_RUN_ALONE = ("output_dir", "hub", "logger", "cluster")


class HubSettings(Settings):
    """The `hub` keys."""

    repo: str | None = None
    private: bool = True

    @field_validator("repo")
    @classmethod
    def _is_a_name(cls, repo: str | None) -> str | None:
        if repo is not None:
            validate_repo_id(repo)
        return repo

    def expect_token(self) -> None:
        """Refuses a missing or invalid token, and changes nothing on the Hub."""
        with _explaining(f"can't write to {self.repo}", can_wait=True):
            HfApi().whoami()

    def prepare(self) -> None:
        """Makes the repository before training, so that a token which can't write there is refused at once."""
        with _explaining(f"can't write to {self.repo}", can_wait=True):
            HfApi().auth_check(self._create_repo(), write=True)

    def _create_repo(self) -> str:
        """Makes the repository unless it exists, and returns its full name."""
        return str(HfApi().create_repo(str(self.repo), private=self.private, exist_ok=True).repo_id)

    def push(self, folder: RunFolder, config: str, start: str) -> None:
        """Uploads model/ and a card, in one commit that also removes any earlier weights."""
        files: dict[str, Path | bytes] = {
            path.relative_to(folder.model).as_posix(): path for path in folder.model.rglob("*") if path.is_file()
        }
        files.setdefault(_CARD, model_card(folder, config, start).encode())
        with _explaining(f"the model is safe in {folder.model}, but it can't be pushed to {self.repo}"):
            name = self._create_repo()
            stale = [file for file in HfApi().list_repo_files(name) if _WEIGHTS.fullmatch(file) and file not in files]
            changes: list[CommitOperation] = [CommitOperationDelete(file) for file in stale]
            changes += [CommitOperationAdd(*each) for each in files.items()]
            commit = HfApi().create_commit(name, changes, commit_message="Add the model that rlhf trained")
        log.info("Pushed the model: %s", commit.commit_url)


@contextmanager
def _explaining(what: str, can_wait: bool = False) -> Iterator[None]:
    """Turns the Hub's failure into a message. With `can_wait`, an outage is only warned of."""
    try:
        yield
    except Exception as error:
        if not is_outage(error):
            fix = "With a token that may write there (`hf auth login`), run the same command again."
            raise UserError(f"hub.repo: {what}: {first_line(error)}\n{fix}") from error
        if not can_wait:
            fix = "Once the Hub answers, run the same command again."
            raise UserError(f"hub.repo: {what}: {describe_failure(error)}\n{fix}") from error
        log.warning("hub.repo: %s just now (%s). It is tried again at the end.", what, describe_failure(error))


def model_card(folder: RunFolder, config: str, start: str) -> str:
    """Writes a card with the first and last evaluation, and the settings as a recipe without their secrets."""
    settings = {name: value for name, value in redacted_settings(config).items() if name not in _OF_THIS_RUN_ALONE}
    groups = {name: option for name, option in settings["defaults"].items() if name not in _OF_THIS_RUN_ALONE}
    recipe = yaml.safe_dump(settings | {"defaults": [{k: v} for k, v in groups.items()]}, sort_keys=False)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", recipe))])
    base = start if _HUB_NAME.fullmatch(start) and not Path(start).exists() else None
    data = ModelCardData(base_model=base, library_name="transformers", tags=["rlhf-trainer", groups["algorithm"]])
    lines = [
        f"---\n{data.to_yaml()}\n---\n",
        f"This model was trained by rlhf-trainer, with `algorithm={groups['algorithm']}`.\n",
        *_results(folder),
        "## Recipe\n\nSave this as `recipe.yaml`, and run `python -m rlhf.run recipe=recipe.yaml`.\n",
        f"{fence}yaml\n{recipe}{fence}\n",
    ]
    return "\n".join(lines)


def _results(folder: RunFolder) -> list[str]:
    """Returns the lines of a table of the held-out metrics before and after training, if there are any."""
    (run := Run(folder.path, folder.path.name)).read_new_lines()
    found = {name: run.start_and_end(name) for name in sorted(run.metrics) if name.startswith("eval/")}
    rows = [
        f"| `{_NOT_IN_A_CELL.sub(' ', printable(name))}` | {values[0]:.4g} | {values[1]:.4g} |"
        for name, values in found.items()
        if values
    ]
    return ["## Held-out results\n\n| Metric | Before | After |\n|---|---|---|", *rows, ""] if rows else []
