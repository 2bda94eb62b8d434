"""Lists a sweep's jobs before Hydra launches any, so that all are checked first and each gets a telling folder."""

import re
from collections.abc import Callable, Sequence

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as Parsed
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rlhf.config.overrides import Override
from rlhf.errors import UserError

_MAX_NAME_LENGTH = 120


def _numbered(name: str, first: int, number: int) -> str:
    """Names a job's folder. Of several jobs with one name, all but the first get their number added."""
    return str(number) if not name else name if number == first else f"{name},{number}"


OmegaConf.register_new_resolver("rlhf.numbered", _numbered, replace=True)


def is_basic(plugin: DictConfig) -> bool:
    """Says whether a launcher or a sweeper is Hydra's default one."""
    return str(plugin._target_).startswith("hydra._internal.")


def is_sweep(hydra: DictConfig) -> bool:
    return hydra.mode == RunMode.MULTIRUN or not is_basic(hydra.sweeper)


class Sweep:
    """The jobs of a sweep, and the names of their folders.

    Under Hydra's own sweeper, `jobs` holds every job's overrides. Another sweeper decides as it goes, so `jobs` holds
    one job as a sample. `lines` are the command's overrides in Hydra's grammar, and `typed` gives one back as the user
    wrote it.
    """

    def __init__(
        self, lines: list[str], sweeper: DictConfig, loader: ConfigLoader, typed: Callable[[str], Override]
    ) -> None:
        self.lines, self._typed = lines, typed
        from_file = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
        parsed = OverridesParser.create(loader).parse_overrides([*from_file, *lines])
        self._swept = {each.key_or_group for each in parsed if _has_several_values(each, sweeper)} - {"output_dir"}
        self._first_with_name: dict[str, int] = {}
        if is_basic(sweeper):
            (self.jobs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
            self._first_with_name = {self._name(job): number for number, job in reversed(list(enumerate(self.jobs)))}
        else:
            self.jobs = [[f"{each.get_key_element()}={_first_value(each)}" for each in parsed]]

    def subdir(self, job: Sequence[str]) -> str:
        """Returns the value of `hydra.sweep.subdir` that names a job's folder by its swept values."""
        name = self._name(job)
        return f"${{rlhf.numbered:'{name}',{self._first_with_name.get(name, -1)},${{hydra.job.num}}}}"

    def _name(self, job: Sequence[str]) -> str:
        swept = (self._typed(line) for line in job if line.partition("=")[0].lstrip("+") in self._swept)
        return re.sub(r"[^\w=,.+-]", "_", ",".join(f"{each.key}={each.text}" for each in swept))[-_MAX_NAME_LENGTH:]


def _has_several_values(override: Parsed, sweeper: DictConfig) -> bool:
    if not override.is_sweep_override():
        return False
    if override.is_interval_sweep():
        if is_basic(sweeper):
            raise UserError(f"{override.input_line} needs a sweeper that draws from it, such as hydra/sweeper=optuna.")
        return True
    values = override.sweep_string_iterator()
    if next(values, None) is None:
        raise UserError(f"{override.input_line} gives no value to sweep.")
    return next(values, None) is not None


def _first_value(override: Parsed) -> str:
    if override.is_interval_sweep():
        return str(override.value().start)  # type: ignore[union-attr]
    return (
        next(override.sweep_string_iterator()) if override.is_sweep_override() else override.get_value_element_as_str()
    )
