import os
import shlex
import subprocess
import sys

import pytest
import torch

from rlhf.cluster.rank_info import RankInfo, backend_for
from rlhf.errors import UserError
from support.layouts import UNEVEN
from support.runs import REWARD, Folder
from support.settings import job

pytestmark = pytest.mark.ranks

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c"]


def on_two_nodes(runner, arguments):
    """torchrun asks DNS for its own name, so it gets a network with nothing but loopback. Returns each node's end."""
    if subprocess.run(["sh", "-c", shlex.join([*ISOLATED, "ip link set lo up"])], capture_output=True).returncode:
        pytest.skip("needs unshare and iproute2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    commands = [shlex.join([*torchrun, f"--node-rank={n}", "-m", "--", "rlhf.run", *arguments]) for n in range(2)]
    nodes = [f"({command} 2>err{n}; echo $? >status{n})" for n, command in enumerate(commands)]
    script = f"ip link set lo up; {nodes[0]} & {nodes[1]}; wait"
    subprocess.run([*ISOLATED, script], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=300, check=True)
    return [(int((runner.path / f"status{n}").read_text()), (runner.path / f"err{n}").read_text()) for n in range(2)]


def test_torchrun_on_two_nodes_shares_a_dated_folder_and_a_sweep_outlasts_a_failed_job(runner):
    runner.set_reward(
        f"import os{REWARD}def fail(completions): return [1 / (1 - int(os.environ['RANK']))] * len(completions)"
    )
    rewards = "reward.function.path=reward.py:fail,reward.py:score"
    _, *arguments = runner.arguments(*UNEVEN, rewards, "strategy=ddp,fsdp")
    for status, err in on_two_nodes(runner, ["-m", *arguments]):
        assert status == 1
        assert err.count("Error: Rank 1: reward.function (reward.py:fail) failed") == 2
    alone = runner.train(*UNEVEN)
    (dated,) = (runner.path / "outputs").iterdir()
    for strategy in ("ddp", "fsdp"):
        Folder(dated / f"reward.function.path=reward.py_score,strategy={strategy}").assert_close_run(alone)


def test_the_real_command_starts_its_ranks_and_listens_on_loopback_only(runner):
    runner.set_reward(
        "import psutil\n"
        "def score(completions):\n"
        "    family = [(launcher := psutil.Process().parent()), *launcher.children()]\n"
        "    addresses = {each.laddr.ip for process in family for each in process.net_connections()}\n"
        "    assert addresses and addresses <= {'127.0.0.1', '::1'}, addresses\n"
        "    return [sum(map(str.isdigit, text)) / 6 for text in completions]"
    )
    done = subprocess.run(runner.command(*UNEVEN, "cluster.processes=2"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("strategy=fsdp generator=hf, 2 processes") == done.stdout.count("step 5/5") == 1
    runner.set_reward(REWARD)
    runner.folder().assert_close_run(runner.train(*UNEVEN, name="alone"))


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("os.chdir('elsewhere')", "isn't the folder that rank 0 sees"),
        ("job = job.model_copy(update={'seed': 1})", "differs from rank 0:\n  seed: 0 -> 1"),
    ],
)
def test_ranks_that_disagree_are_refused(runner, difference, message):
    (runner.path / "elsewhere").mkdir()
    before = f"""
import os
from rlhf.storage import run_folder
from rlhf.train import assembly as module
run, run_folder._SECONDS_TO_APPEAR = module.run, 0
def differing(job, config):
    if os.environ["RANK"] == "1":
        {difference}
    run(job, config)
module.run = differing
"""
    launch = runner.start("cluster.processes=2", "output_dir=run", before=before)
    assert launch.wait() == 1
    assert message in launch.err


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.usefixtures("four_gpus")
def test_every_visible_gpu_gets_a_process_unless_the_strategy_is_single():
    assert (job().processes, job("strategy=single").processes, job("cluster.processes=2").processes) == (4, 1, 2)
    with pytest.raises(UserError, match="only 4 GPUs"):
        job("cluster.processes=5")


@pytest.mark.usefixtures("four_gpus")
def test_the_local_rank_picks_the_device_and_the_device_the_backend(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(UserError, match="not RANK, LOCAL_RANK"):
        RankInfo.from_environment()
    for name, value in {"RANK": 6, "LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 4, "MASTER_ADDR": "", "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    assert job().processes == 8
    assert RankInfo.from_environment().device() == torch.device("cuda", 2)
    assert backend_for(RankInfo.from_environment().device()) == "cpu:gloo,cuda:nccl"
    assert backend_for(torch.device("cpu")) == "gloo"
    with pytest.raises(UserError, match="the launcher started 4"):
        job("cluster.processes=2")
