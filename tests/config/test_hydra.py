"""What a user of any other Hydra application would type. test_hydra_plugins.py has the launchers and sweepers."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from rlhf import report
from rlhf.api import compose
from rlhf.config.command_line import plan
from rlhf.errors import UserError

SFT = ["algorithm=sft", "train.steps=1"]


def write(folder, **files):
    """A double underscore in a name stands for a slash."""
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/')}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return folder


def values(*arguments):
    (job,) = plan(list(map(str, arguments)))
    return job.values


def without_output_dir(runner, *overrides):
    return runner.arguments(*overrides)[1:]


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.iterdir())


def test_hydra_run_dir_is_the_run_folder_and_resumes(runner):
    command = without_output_dir(runner, *SFT, "seed=3", "hydra.run.dir=runs/${hydra.job.name}-${seed}")
    assert runner.main(command) == 0, runner.err
    assert runner.folder("runs/rlhf-3").steps()
    assert runner.main([*command, "train.steps=2"]) == 0, runner.err
    assert "Resuming after step 1" in runner.err
    assert not (runner.path / "outputs").exists()


def test_output_dir_wins_over_hydras_folder(runner):
    runner.train(*SFT, "hydra.run.dir=other")
    assert not (runner.path / "other").exists()


def test_hydra_sweep_dir_and_subdir_place_the_jobs(runner):
    sweep = ["-m", "seed=range(2)", "hydra.sweep.dir=sweep", "hydra.sweep.subdir=${hydra.job.num}_${seed}"]
    assert runner.main(without_output_dir(runner, *SFT, *sweep)) == 0, runner.err
    assert files_under(runner.path / "sweep") == ["0_0", "1_1", "multirun.yaml"]
    assert yaml.safe_load((runner.path / "sweep/1_1/config.yaml").read_text())["seed"] == 1


def test_jobs_that_would_share_a_folder_are_refused():
    with pytest.raises(UserError, match=r"share the folder .*same.*hydra\.sweep\.subdir"):
        plan(["-m", "seed=0,1", "hydra.sweep.subdir=same"])


def test_chdir_makes_the_run_folder_the_working_directory(runner):
    runner.set_reward("def score(completions):\n open('seen', 'w').close()\n return list(map(len, completions))")
    given = ["data.train=data.jsonl", "reward.function.path=reward.py:score", "hydra.job.chdir=true", "train.steps=1"]
    assert f"Relative paths start at {runner.path}/run." in runner.error(*given)
    whole = ["data.train=${hydra:runtime.cwd}/data.jsonl", "hydra.job.chdir=true", "hydra.run.dir=here"]
    assert runner.main(without_output_dir(runner, *whole, "train.steps=1")) == 0, runner.err
    assert (runner.path / "here/seen").exists()
    assert runner.folder("here").steps()


def test_range_and_glob_sweep():
    jobs = plan(["-m", "seed=range(0,4,2)", "model=glob(qwen*,exclude=[qwen7b,qwen3*])", "output_dir=o"])
    assert [job.values["output_dir"] for job in jobs] == [
        f"o/seed={seed},model={model}" for seed in (0, 2) for model in ("qwen0_5b", "qwen1_5b")
    ]


def test_now_is_one_time_for_all_jobs_and_hydras_values_can_be_read():
    folder = "output_dir=o/${now:%Y}/${now:%f}"
    first, second = plan(["-m", "algorithm=grpo,rloo", folder, "data.cache_dir=${hydra:runtime.choices.algorithm}"])
    assert Path(first.values["output_dir"]).parent == Path(second.values["output_dir"]).parent
    assert Path(first.values["output_dir"]).parts[1] == time.strftime("%Y")
    assert (first.values["data"]["cache_dir"], second.values["data"]["cache_dir"]) == ("grpo", "rloo")
    assert values("hydra.run.dir=a", "output_dir=${hydra:runtime.output_dir}/b")["output_dir"] == f"{Path.cwd()}/a/b"


def test_a_tilde_clears_a_setting_and_removes_an_entry():
    assert values("~optimizer.max_grad_norm")["optimizer"]["max_grad_norm"] is None
    assert list(values("reward=[math,format]", "~reward.math")["reward"]) == ["format"]
    assert values("~logger")["logger"] == {}
    with pytest.raises(UserError, match=r"Did you mean optimizer\.max_grad_norm"):
        values("~optimizer.max_grad_nrom")


EXPERIMENT = """
# @package _global_
defaults:
  - override /algorithm: dpo
  - override /model: qwen1_5b
algorithm: {beta: 0.3}
optimizer: {lr: 0.002}
""".lstrip()


def test_an_experiment_chooses_groups_and_values_and_the_command_line_wins(tmp_path):
    given = ["--config-dir", write(tmp_path, experiment__mine=EXPERIMENT), "+experiment=mine"]
    assert values(*given, "output_dir=o") == values(
        "algorithm=dpo", "model=qwen1_5b", "algorithm.beta=0.3", "optimizer.lr=0.002", "output_dir=o"
    )
    changed = values(*given, "algorithm=ipo", "optimizer.lr=0.001")
    assert (changed["algorithm"]["beta"], changed["optimizer"]["lr"]) == (0.3, 0.001)
    assert changed["algorithm"]["loss"] == values("algorithm=ipo")["algorithm"]["loss"]


def test_a_mistyped_key_or_name_of_an_experiment_is_answered(tmp_path):
    write(tmp_path, experiment__mine=EXPERIMENT.replace("beta", "bata"))
    with pytest.raises(UserError, match=r"Did you mean algorithm\.beta"):
        values("--config-dir", tmp_path, "+experiment=mine")
    with pytest.raises(UserError, match="Did you mean mine"):
        values("--config-dir", tmp_path, "+experiment=mien")


def test_config_name_starts_from_a_file_of_ones_own(tmp_path):
    write(tmp_path, mine="defaults: [config, {override algorithm: sft}, _self_]\nseed: 4", bare="seed: 4")
    assert values("-cd", tmp_path, "-cn", "mine", "output_dir=o") == values("algorithm=sft", "seed=4", "output_dir=o")
    with pytest.raises(UserError, match=re.escape("defaults: [config, _self_]")):
        values("-cd", tmp_path, "-cn", "bare")


def test_a_file_can_hold_the_whole_sweep(tmp_path):
    sweep = "# @package _global_\nhydra: {mode: MULTIRUN, sweep: {dir: o}, sweeper: {params: {seed: '1,2'}}}"
    jobs = plan(["-cd", str(write(tmp_path, experiment__seeds=sweep)), "+experiment=seeds"])
    assert [(job.values["seed"], job.values["output_dir"]) for job in jobs] == [(1, "o/seed=1"), (2, "o/seed=2")]


def test_a_swept_experiment_does_not_add_its_own_sweep(runner):
    seeds = "# @package _global_\nhydra: {sweeper: {params: {seed: '1,2'}}}"
    folder = write(runner.path / "mine", experiment__a=seeds, experiment__b="# @package _global_\nseed: 5")
    assert runner.main(runner.arguments(*SFT, "-m", "-cd", str(folder), "+experiment=a,b")) == 0, runner.err
    assert len(list(runner.path.rglob("metrics.jsonl"))) == 2


def test_hydra_mode_run_makes_one_job_of_a_files_sweep(tmp_path):
    sweep = "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}"
    given = ["-cd", str(write(tmp_path, experiment__seeds=sweep)), "+experiment=seeds", "hydra.mode=RUN"]
    assert values(*given)["seed"] == 0
    assert len(plan([*given, "-m"])) == 2


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-m seed=1,2 --cfg hydra", "only one of -m and --cfg. Only a plain --cfg job shows a sweep"),
        ("-m --info", "only one of -m and --info"),
        ("--resolve", "--resolve goes with --cfg"),
    ],
)
def test_flags_that_hydra_refuses_together_are_explained(runner, flags, said):
    assert runner.main(flags.split()) == 1
    assert said in runner.err
    assert "Traceback" not in runner.err


def test_hydra_searchpath_adds_options(tmp_path):
    write(tmp_path, model__mine="path: my/model")
    assert values(f"hydra.searchpath=[file://{tmp_path}]", "model=mine")["model"]["path"] == "my/model"


SEARCH_PATH_PLUGIN = """
from hydra.plugins.search_path_plugin import SearchPathPlugin
class Lab(SearchPathPlugin):
    def manipulate_search_path(self, search_path):
        search_path.append("lab", "pkg://lab_conf")
"""


def command(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "rlhf.run", *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_search_path_plugin_adds_options(tmp_path):
    write(tmp_path, lab_conf__model__ours="path: lab/model")
    (tmp_path / "lab_conf/__init__.py").touch()
    (tmp_path / "hydra_plugins").mkdir()
    (tmp_path / "hydra_plugins/lab.py").write_text(SEARCH_PATH_PLUGIN)
    shown = command("model=ours", "--cfg", "job", PYTHONPATH=f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    assert yaml.safe_load(shown)["model"]["path"] == "lab/model"


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--cfg job --resolve", "seed: 7"),
        ("--cfg job --package train.steps", "7"),
        ("--cfg all --resolve", "steps: 7"),
        ("--cfg hydra --package hydra.run", "dir: outputs/${now:"),
        ("--info defaults", "algorithm/grpo"),
        ("--info searchpath", "pkg://rlhf.conf"),
        ("--info", "Installed Hydra Plugins"),
    ],
)
def test_hydras_flags_show_the_values_that_a_run_would_use_and_write_nothing(runner, flags, shown):
    before = files_under(runner.path)
    assert runner.main(["recipe=quickstart", "train.steps=7", "seed=${train.steps}", *flags.split()]) == 0, runner.err
    assert shown in runner.out
    assert files_under(runner.path) == before


class Recorder:
    """A Hydra callback, which adds a line to calls.jsonl at each call."""

    def __getattr__(self, name):
        if not name.startswith("on_"):
            raise AttributeError(name)

        def record(config, job_return=None, **_):
            status = job_return and job_return.status.name
            value = job_return.return_value if status == "COMPLETED" else None
            with Path("calls.jsonl").open("a") as file:
                print(json.dumps([name, config.train.steps, status, value]), file=file)

        return record


def test_callbacks_see_each_job_with_its_settings_and_its_end(runner, monkeypatch):
    monkeypatch.setitem(sys.modules, "recording", sys.modules[__name__])
    callback = "+hydra.callbacks.mine._target_=recording.Recorder"
    assert runner.main(runner.arguments(*SFT, "-m", f"data.train={runner.rows('sft')},absent.jsonl", callback)) == 1
    (done,) = (runner.path / "run").glob("*/metrics.jsonl")
    assert [json.loads(line) for line in (runner.path / "calls.jsonl").read_text().splitlines()] == [
        ["on_multirun_start", 1, None, None],
        ["on_job_start", 1, None, None],
        ["on_job_end", 1, "COMPLETED", json.loads(done.read_text().splitlines()[-1])["loss"]],
        ["on_job_start", 1, None, None],
        ["on_job_end", 1, "FAILED", None],
    ]


def test_the_report_names_the_best_job_by_sweep_metric(runner):
    runner.train("algorithm=sft", "train.steps=3", "-m", "optimizer.lr=1e-6,1e-2,1e-4")
    assert report.main(["run"]) == 0
    assert "optimizer.lr=1e-2, with the lowest last loss" in (runner.path / "run/report.html").read_text()


def test_a_sweep_metric_that_was_never_logged_is_named_and_the_results_are_kept(runner):
    assert "has logged no eval/reward. Choose one of" in runner.error(*SFT, "sweep_metric=eval/reward")
    assert runner.folder().weights()


def test_tab_completes_groups_options_and_keys_in_bash():
    script = """
        eval "$(python -m rlhf.run -sc install=bash)"
        for word in algo algorithm=grp optimizer.max; do
            COMP_LINE="python -m rlhf.run $word" rlhf_completion python; echo "${COMPREPLY[@]}"
        done"""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["algorithm. algorithm=", "algorithm=grpo", "optimizer.max_grad_norm="]


def test_compose_works_inside_another_hydra_application(tmp_path):
    (tmp_path / "app.py").write_text(
        "import hydra\n"
        "from hydra.core.hydra_config import HydraConfig\n"
        "from rlhf.api import compose\n"
        "@hydra.main(config_path='.', config_name='theirs', version_base='1.3')\n"
        "def app(config):\n"
        "    ours = compose('algorithm=dpo', {'seed': config.seed}, 'output_dir=${hydra:runtime.output_dir}/rlhf')\n"
        "    print(ours['seed'], ours['output_dir'], HydraConfig.get().job.name, hydra.compose('theirs').seed)\n"
        "app()\n"
    )
    write(tmp_path, theirs="seed: 1")
    done = subprocess.run(
        [sys.executable, "app.py", "seed=5", "hydra.run.dir=out"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["5", f"{tmp_path}/out/rlhf", "app", "1"], done.stderr


@pytest.mark.parametrize("name", ["model__mine", "recipe__mine"])
def test_compose_sees_a_file_that_was_edited_since_its_last_call(tmp_path, name):
    for path in ("first", "second"):
        write(tmp_path, **{name: f"path: {path}" if name.startswith("model") else f"model: {{path: {path}}}"})
        assert compose(name.replace("__", "="), config_dir=tmp_path)["model.path"] == path


def test_hydras_log_file_holds_the_runs_lines_but_no_secret(runner, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "hunter2hunter2")
    runner.set_reward("import os\ndef score(prompts): raise ValueError('refused ' + os.environ['MY_API_KEY'])")
    assert runner.main(runner.arguments("hydra/job_logging=default")) == 1
    logged = (runner.path / "run/rlhf.log").read_text()
    assert "refused" in logged
    assert "hunter2" not in logged
