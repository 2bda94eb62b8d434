import getpass
import json
import os
import subprocess
from pathlib import Path

import pytest

from rlhf.cluster.slurm_memory import memory_share
from support.processes import wait_until
from support.replay import ADAM
from support.runs import Folder

pytestmark = pytest.mark.slurm

SLURM = ["cluster=slurm", "cluster.gpus_per_node=0"]
PLUGIN = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=30"]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName=localhost CPUs=4 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def node():
    path = Path(os.environ["SLURM_CONF"])
    path.write_text(CONFIGURATION.format(user=getpass.getuser(), folder=path.parent))
    daemons = [subprocess.Popen([f"/usr/sbin/{name}", "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle")
        yield
        slurm("scancel", f"--user={getpass.getuser()}")
        wait_until(lambda: not slurm("squeue", "--noheader"))
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


SIGNALLING = """
import os, subprocess, time
def score(completions, trainer_state, **_):
    if trainer_state.global_step == 2 and os.environ.get("RANK") == "1" and "SLURM_RESTART_COUNT" not in os.environ:
        subprocess.run(["scancel", "--signal=USR2", os.environ["SLURM_JOB_ID"]])
        time.sleep(100)
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


def test_a_signalled_job_saves_is_requeued_and_ends_as_an_unbroken_one(runner):
    settings = [*ADAM, "cluster.processes=2", "train.steps=4"]
    whole = runner.launch(*settings, name="whole")
    runner.set_reward(SIGNALLING)
    assert runner.main(runner.arguments(*settings, *SLURM)[1:]) == 0, runner.err
    assert "Leaving doesn't cancel" in runner.err
    assert "Loaded" not in runner.err
    (folder,) = (runner.path / "outputs").iterdir()
    (first_task,) = folder.glob("slurm/*_0_log.out")
    assert "Resuming after step 2" in first_task.read_text()
    Folder(folder).assert_same_run(whole)


def test_a_sweep_through_hydras_launcher_has_a_job_of_two_ranks_that_is_requeued_once(runner):
    settings = [*ADAM, "train.steps=4"]
    wholes = [runner.launch(*settings, f"cluster.processes={count}", name=f"whole-{count}") for count in (1, 2)]
    runner.set_reward(SIGNALLING)
    sweep = ["-m", "cluster.processes=1,2", *PLUGIN, "hydra.launcher.comment=mine"]
    assert runner.main(runner.arguments(*settings, *sweep)[1:]) == 0, runner.err
    (folder,) = (runner.path / "outputs").iterdir()
    for count, whole in enumerate(wholes, 1):
        Folder(folder / f"cluster.processes={count}").assert_same_run(whole)
    logs = "".join(path.read_text() for path in folder.glob(".submitit/*/*_0_log.*"))
    assert (logs.count("Requeueing"), logs.count("Resuming after step 2")) == (1, 1)
    assert "Comment=mine" in slurm("scontrol", "show", "job")


def test_a_job_of_hydras_launcher_that_fails_on_its_second_rank_has_the_cause_in_its_log(runner):
    runner.set_reward("import os\ndef score(prompts): return [1 / (1 - int(os.environ['RANK']))] * len(prompts)")
    done = subprocess.run(runner.command(*PLUGIN, "hydra.launcher.tasks_per_node=2"), capture_output=True, text=True)
    assert done.returncode == 1
    assert "didn't finish: Rank 1: reward.function" in done.stderr
    assert "ZeroDivisionError" in next(runner.path.glob("run/.submitit/*/*_1_log.err")).read_text()


def test_a_critic_apart_brings_ray_into_the_allocation(runner):
    settings = [*ADAM, "algorithm=ppo", "algorithm.max_update_kl=1e-6", "train.steps=3"]
    whole = runner.train(*settings, name="whole")
    runner.set_reward(SIGNALLING.replace('"RANK") == "1"', '"RANK") == "0"'))
    run = runner.train(*settings, *SLURM, "cluster.apart.critic=1")
    assert "Resuming after step 2" in next(run.path.glob("slurm/*_0_log.out")).read_text()
    assert run.lines() == whole.lines()
    assert {line["skipped_epochs"] for line in run.steps()} == {1}
    runner.set_reward("def score(completions): return 1 / 0")
    assert runner.main(runner.arguments(*SLURM, "cluster.apart.reward=1", name="failing")) == 1
    assert "didn't finish: reward.function" in runner.err


def test_a_sweep_is_one_array_in_which_a_failed_rank_fails_its_job(runner):
    runner.set_reward(
        "import os\ndef score(prompts, fails): return [1 / (1 - fails * int(os.environ['RANK']))] * len(prompts)"
    )
    sweep = ["-m", "reward.function.kwargs.fails=0,1", "cluster.processes=2", "cluster.options.comment=a; b $(c)"]
    assert runner.main(runner.arguments(*SLURM, *sweep)) == 1
    assert "1 of 2 jobs failed" in runner.err
    assert "_1 didn't finish: Rank 1: reward.function" in runner.err
    assert (runner.path / "run/reward.function.kwargs.fails=0/model").exists()
    assert "Comment=a; b $(c)" in slurm("scontrol", "show", "job")


def test_nothing_is_submitted_if_anything_is_wrong(runner):
    before = slurm("squeue", "--states=all", "--noheader", "--format=%i")
    assert "optimizer.lr=-1" in runner.error(*SLURM, "-m", "optimizer.lr=1,-1")
    assert "cluster.gpus_per_node must be set" in runner.error("cluster=slurm")
    assert "HOURS:MINUTES:SECONDS" in runner.error(*SLURM, "cluster.time=10:00")
    assert "cluster.partition" in runner.error(*SLURM, "cluster.partition=main\ntouch x")
    assert "invalid partition" in runner.error(*SLURM, "cluster.partition=other")
    assert "invalid partition" in runner.error(*PLUGIN, "hydra.launcher.partition=other")
    assert "optimizer.lr=-1" in runner.error(*PLUGIN, "-m", "optimizer.lr=1,-1")
    assert runner.main(runner.arguments(*PLUGIN, "dry_run=true")) == 0, runner.err
    assert set(slurm("squeue", "--states=all", "--noheader", "--format=%i").split()) <= set(before.split())


RESOURCES = """
import json, os, pathlib
def score(completions):
    names = ["SLURM_CPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"]
    pathlib.Path("seen.json").write_text(json.dumps([os.environ.get(name) for name in names]))
    return [len(text) for text in completions]
"""


@pytest.mark.parametrize(
    ("options", "seen"), [([], ["3", "5400", None]), (["cluster.options.mem_per_cpu=7"], ["3", None, "7"])]
)
def test_a_task_gets_its_cpus_and_their_share_of_the_memory(runner, options, seen):
    runner.set_reward(RESOURCES)
    runner.train(*SLURM, "train.steps=1", "cluster.cpus_per_process=3", *options)
    assert json.loads((runner.path / "seen.json").read_text()) == seen


def test_memory_follows_the_share_of_the_gpus_on_the_node_that_gives_least(tmp_path, monkeypatch):
    nodes = ["cpu*|64000|64|(null)", "gpu|800000|96|gpu:h100:8(S:0-1),tmp:1", "gpu|240000|32|gpu:4", "old|1|8|gpu:2"]
    (tmp_path / "sinfo").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in nodes))
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    asked = [("gpu", 16, 2), ("gpu", 64, 8), (None, 16, 0), ("old", 8, 1), ("cpu", 8, 1)]
    assert [memory_share(*each) for each in asked] == [108000, 720000, 14400, 0, 0]
