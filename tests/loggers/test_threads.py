import subprocess
import sys
import threading

import pytest

from rlhf.loggers import threads
from rlhf.loggers.base import LoggedRun
from rlhf.loggers.console import ConsoleLogger, ConsoleSettings
from rlhf.loggers.threads import Loggers
from support.processes import wait_until

OWN_LOGGER = """
from rlhf.loggers.base import LoggerSettings

class Mine(LoggerSettings):
    def build(self, run):
        return self
    def log(self, step, metrics, samples):
        print(step, metrics["reward"], len(samples))
    def close(self, has_failed):
        print(has_failed)
"""
PLACES = [(ConsoleSettings, "build"), (ConsoleLogger, "log"), (ConsoleLogger, "close")]


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize(("owner", "method"), PLACES)
def test_a_logger_that_raises_is_warned_of_once_and_training_goes_on(runner, monkeypatch, owner, method):
    def fail(*_):
        raise ConnectionError("https://me:hunter2@host.test is down")

    monkeypatch.setattr(owner, method, fail)
    assert runner.train().checkpoints() == ["step-2"]
    assert runner.err.count("Warning: logger.console failed: https://[hidden]@host.test is down.") == 1


@pytest.mark.parametrize(("owner", "method"), PLACES)
def test_a_logger_that_hangs_is_left_behind(runner, monkeypatch, release, owner, method):
    monkeypatch.setattr(owner, method, lambda *_: release.wait())
    monkeypatch.setattr(ConsoleSettings, "seconds_to_close", 0.01)
    monkeypatch.setattr(threads, "_SECONDS_TO_WAIT", 0.01)
    assert (runner.train().path / "model").is_dir()
    assert "logger.console failed: it didn't finish within 0.01 s" in runner.err


@pytest.mark.parametrize(("most_behind", "expected"), [(1e9, [1, 2, 3, 4]), (0, [1, 4])])
def test_a_logger_catches_up_unless_it_is_too_far_behind(tmp_path, monkeypatch, release, most_behind, expected):
    steps = []
    monkeypatch.setattr(ConsoleLogger, "log", lambda _, step, *rest: release.wait() and steps.append(step))
    monkeypatch.setattr(threads, "_MAX_SECONDS_BEHIND", most_behind)
    monkeypatch.setattr(threads, "_SECONDS_TO_WAIT", 0.01)
    with Loggers({"console": ConsoleSettings()}, LoggedRun(tmp_path, "", 4, None)) as loggers:
        for step in (1, 2, 3):
            loggers.log(step, {}, [])
        release.set()
        wait_until(loggers._threads[0]._pending[-1].done.is_set)
        loggers.log(4, {}, [])
    assert steps == expected


def test_a_logger_that_failed_once_gets_the_later_steps_and_hears_how_the_run_ended(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(ConsoleLogger, "log", lambda _, step, *rest: calls.append(2 // (step - 1)))
    monkeypatch.setattr(ConsoleLogger, "close", lambda _, has_failed: calls.append(f"failed: {has_failed}"))
    loggers = Loggers({"console": ConsoleSettings()}, LoggedRun(tmp_path, "", 2, None))
    for step in (1, 2):
        loggers.log(step, {}, [])
    with pytest.raises(KeyError), loggers:
        raise KeyError
    assert calls == [2, "failed: True"]


def test_a_logger_of_the_users_own_gets_the_lines_of_the_run(runner, monkeypatch):
    (runner.path / "conf/logger").mkdir(parents=True)
    (runner.path / "conf/logger/mine.yaml").write_text("# @package logger.mine\n_target_: own_logger.Mine\n")
    (runner.path / "own_logger.py").write_text(OWN_LOGGER)
    monkeypatch.syspath_prepend(runner.path)
    run = runner.train("--config-dir=conf", "logger=mine")
    assert runner.out.splitlines() == [*(f"{line['step']} {line['reward']} 16" for line in run.steps()), "False"]


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_missing_library_is_refused_with_the_settings(runner, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    assert f"-e '.[{name}]'" in runner.error(f"logger=[console,{name}]", "model.path=never-looked-for")
    assert not (runner.path / "run").exists()


def test_a_plain_run_imports_neither_library(runner):
    code = "import sys, rlhf.run, rlhf.loggers.wandb, rlhf.loggers.tensorboard; assert not rlhf.run.main(sys.argv[1:])"
    code += "; print({'wandb', 'tensorboard'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code, *runner.arguments()]).endswith(b"\nset()\n")
