"""Hydra's real joblib, submitit and Optuna plugins, through the real command. cluster/test_slurm.py has Slurm."""

import subprocess

import pytest
import yaml

from rlhf import report
from support.runs import Folder

pytestmark = pytest.mark.ranks

SFT = ["algorithm=sft", "train.steps=3"]


def run(runner, *overrides):
    return subprocess.run(runner.command(*overrides), capture_output=True, text=True, timeout=400)


def test_a_joblib_sweep_equals_its_jobs_run_alone_also_on_two_ranks(runner):
    done = run(runner, "-m", "cluster.processes=1,2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert done.returncode == 0, done.stderr
    for processes in ("cluster.processes=1", "cluster.processes=2"):
        alone = runner.launch(processes, name=processes)
        runner.folder(f"run/{processes}").assert_same_run(alone)


def test_a_job_that_fails_under_joblib_fails_the_command_but_not_the_other_job(runner):
    runner.set_reward("def score(completions, by): return [len(text) / by for text in completions]")
    done = run(runner, "-m", "reward.function.kwargs.by=0,1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr
    assert "src/rlhf" not in done.stderr
    assert runner.folder("run/reward.function.kwargs.by=1").weights()


def test_submitits_local_launcher_makes_its_tasks_ranks_and_needs_no_m(runner):
    done = run(runner, "hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
    assert done.returncode == 0, done.stderr
    runner.folder().assert_same_run(runner.launch("cluster.processes=2", name="alone"))


def test_a_second_task_that_fails_under_submitits_local_launcher_fails_the_command(runner):
    runner.set_reward("import os\ndef score(prompts): return [1 / (1 - int(os.environ['RANK']))] * len(prompts)")
    done = run(runner, "hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
    assert done.returncode == 1
    assert "run failed. The cause is in the log" in done.stderr
    assert "ZeroDivisionError" in next(runner.path.glob("run/.submitit/*/*_1_log.err")).read_text()


def test_optuna_finds_the_learning_rate_that_the_report_shows_as_best(runner):
    study = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=0"]
    done = run(runner, *SFT, "-m", *study, "optimizer.lr=tag(log,interval(1e-6,1e-2))")
    assert done.returncode == 0, done.stderr
    trials = {
        folder: (Folder(folder).steps()[-1]["loss"], yaml.safe_load((folder / "config.yaml").read_text())["optimizer"])
        for folder in runner.path.glob("run/optimizer.lr=*")
    }
    assert len({loss for loss, _ in trials.values()}) == 4
    best = min(trials, key=lambda folder: trials[folder][0])
    found = yaml.safe_load((runner.path / "run/optimization_results.yaml").read_text())
    assert (found["best_value"], found["best_params"]) == (trials[best][0], {"optimizer.lr": trials[best][1]["lr"]})
    assert report.main(["run"]) == 0
    assert f"{best.name}, with the lowest last loss" in (runner.path / "run/report.html").read_text()
