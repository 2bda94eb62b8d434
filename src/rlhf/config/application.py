"""What `python -m rlhf.run` does around Hydra: it checks every job before any starts, and returns an exit status."""

import argparse
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from hydra.core.plugins import Plugins

from rlhf.config.command_line import (
    CommandPlan,
    make_loader,
    plan_command,
    print_help_or_config,
    read_flags,
    skipping_argparse_help_check,
)
from rlhf.config.composition import Composition
from rlhf.config.groups import composing
from rlhf.config.loader import Loader
from rlhf.config.overrides import escaped, quoted
from rlhf.config.sweeps import is_basic
from rlhf.errors import JobFailed, UserError
from rlhf.process_log import exit_status

log = logging.getLogger(__name__)

# Hydra's own function completes `python FILE` alone, so that case is left to it.
_COMPLETION = """
rlhf_completion() {
    if [[ $COMP_LINE == *" -m rlhf.run "* ]]; then
        read -ra COMPREPLY <<< "$(COMP_LINE=$COMP_LINE "$1" -m rlhf.run -sc query=bash 2>/dev/null)"
    else
        hydra_bash_completion
    fi
}
complete -o nospace -o default -F rlhf_completion python python3"""


def run_application(application: Callable[[], object], arguments: Sequence[str]) -> int:
    """Runs the function that `hydra.main` has made, on these arguments. Returns 1 if a job failed, and else 0."""
    flags = read_flags(arguments)
    if flags.shell_completion:
        _complete(application, flags, arguments)
        return 0
    planned = plan_command(flags)
    if print_help_or_config(flags, planned):
        return 0
    _refuse_conflicting_flags(flags)
    if flags.cfg or flags.info or flags.hydra_help:
        _call_hydra(application, planned.loader, flags, arguments)
        return 0
    jobs = planned.jobs()
    # These import torch, which help and mistyped keys shouldn't wait for.
    from rlhf.config import task
    from rlhf.config.starting import start
    from rlhf.config.validation import validate

    for job in jobs:
        validate(job)
    task.failed.clear()
    if all(job.values["dry_run"] for job in jobs):  # it must queue nothing and write nothing, so Hydra stays out
        for job in jobs:
            if status := exit_status(lambda: start(job)):  # noqa: B023
                if status > 128:
                    return status
                task.failed.append(job.values["output_dir"])
    else:
        try:
            with _launching(planned, jobs) as flags.overrides:
                _call_hydra(application, planned.loader, flags, arguments)
        except JobFailed as failure:
            if not task.failed:  # a launcher ran it in another process
                log.error("%s", failure)
                return 1
    if task.failed and len(jobs) > 1:
        log.error("%d of %d jobs failed: %s", len(task.failed), len(jobs), " ".join(task.failed))
    return int(bool(task.failed))


def _refuse_conflicting_flags(flags: argparse.Namespace) -> None:
    """Refuses flags that exclude each other. Hydra does so too, but with a traceback."""
    if flags.resolve and not flags.cfg:
        raise UserError("--resolve goes with --cfg, as in --cfg job --resolve.")
    given = {"--run": flags.run, "-m": flags.multirun, "--cfg": flags.cfg, "--info": flags.info}
    if len(names := [name for name, value in given.items() if value]) > 1:
        hint = " Only a plain --cfg job shows a sweep. For the rest, drop -m and give each key one value."
        raise UserError(f"Hydra takes only one of {' and '.join(names)}.{hint * (flags.multirun and not flags.run)}")


@contextmanager
def _launching(planned: CommandPlan, jobs: Sequence[Composition]) -> Iterator[list[str]]:
    """Yields the overrides that make Hydra launch the planned jobs, and then removes the folders that stay empty."""
    lines, launcher = list(planned.lines), planned.hydra.launcher
    on_slurm = any("save_seconds" in job.values["cluster"] for job in jobs)
    if on_slurm:
        from hydra_plugins._rlhf_slurm import SlurmLauncher

        Plugins.instance().register(SlurmLauncher)
        planned.loader.launcher = f"{SlurmLauncher.__module__}.{SlurmLauncher.__name__}"
    if "gpus_per_node" in launcher and not (launcher.gpus_per_node or jobs[0].values["cluster"].get("gpus_per_node")):
        log.warning("The launcher asks for no GPU, so this runs on CPUs. To have some: hydra.launcher.gpus_per_node=N")
    if planned.sweep is None and (on_slurm or not is_basic(launcher)):  # Hydra asks a launcher only in a sweep
        lines = [*planned.loader.hydra_overrides(lines), *planned.task_lines, "hydra.mode=MULTIRUN"]
        lines += ["hydra.sweep.dir=${hydra.run.dir}", "hydra.sweep.subdir=''", "hydra.sweeper.params=null"]
    for folder in planned.folders:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(f"output_dir: {nearest} is a file. Give a folder.")
    new = {path for each in planned.folders for path in (each, *each.parents) if not path.exists()}
    with ExitStack() as cleanup:
        if os.environ.get("RANK", "0") != "0":  # torchrun's other ranks would date folders of their own
            scratch = quoted(escaped(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlhf-"))))
            lines += [f"hydra.sweep.dir={scratch}"] if planned.sweep else []
        cleanup.callback(_remove_empty, new)
        yield lines


def _remove_empty(folders: set[Path]) -> None:
    for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
        with suppress(OSError):
            folder.rmdir()


def _call_hydra(
    application: Callable[[], object], loader: Loader, flags: argparse.Namespace, given: Sequence[str]
) -> None:
    """Runs the Hydra application with these arguments and our loader, and has it raise errors, not print them.

    Hydra has no hook for either, so this patches it for the length of the call.
    """
    typed = read_flags(given).overrides
    rest = [each for each in given if each not in typed] + [f"--config-dir={flags.config_dir}"] * bool(flags.config_dir)
    plugins = logging.getLogger("hydra_plugins")
    with ExitStack() as undo, ExitStack() as until_loading, composing():

        def our_loader(config_search_path: object) -> Loader:
            until_loading.close()
            return loader

        until_loading.enter_context(patch("hydra._internal.hydra.ConfigLoaderImpl", our_loader))
        until_loading.enter_context(patch.object(sys, "argv", ["run.py", *flags.overrides, *rest]))
        until_loading.enter_context(skipping_argparse_help_check())
        undo.enter_context(patch.object(plugins, "handlers", logging.getLogger("rlhf").handlers))
        undo.enter_context(patch.object(logging.root, "handlers", list(logging.root.handlers)))
        undo.callback(logging.root.setLevel, logging.root.level)
        if "HYDRA_FULL_ERROR" not in os.environ:
            os.environ["HYDRA_FULL_ERROR"] = "1"
            undo.callback(os.environ.pop, "HYDRA_FULL_ERROR")
        plugins.setLevel(logging.INFO)
        application()


def _complete(application: Callable[[], object], flags: argparse.Namespace, arguments: Sequence[str]) -> None:
    """Answers a shell's request for tab completion, or prints the script that installs it."""
    if line := os.environ.get("COMP_LINE"):
        os.environ["COMP_LINE"] = re.sub(r"^.*?-m\s+rlhf\.run\b", "python run.py", line)
    _call_hydra(application, make_loader(flags), flags, arguments)
    if {"install=bash", "install=zsh"} & set(flags.overrides):
        print(_COMPLETION)
