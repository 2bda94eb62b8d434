import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import tiny
from support.engines import dying, lay_fuses
from support.layouts import UNEVEN
from support.online_oracle import Oracle
from support.processes import wait_until
from support.replay import ADAM

pytestmark = pytest.mark.ray

RAY = Path(sys.executable).with_name("ray")


@contextmanager
def ray_cluster(nodes, **head):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for number in range(nodes):
            cluster.add_node(num_cpus=3, **{} if number else head)
        cluster.wait_for_nodes()
        yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture
def cluster():
    with ray_cluster(2, include_dashboard=False) as cluster:
        yield cluster


@pytest.fixture
def head():
    """Alone, since nodes on one machine would delete each other's copy of a job's working directory."""
    with ray_cluster(1, include_dashboard=True) as cluster:
        yield cluster


def joining(cluster):
    return ["cluster=ray", f"cluster.address={cluster.address}"]


ONCE = """
import os, pathlib
def score(completions, trainer_state, **_):
    if trainer_state.global_step == 2 and os.environ.get("RANK") == "1" and not pathlib.Path("died").exists():
        pathlib.Path("died").touch()
        os.kill(os.getpid(), 9)
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


def test_two_ranks_on_two_nodes_give_the_local_gradient_though_one_dies(runner, cluster):
    runner.set_reward(ONCE)
    run = runner.launch(*UNEVEN, *joining(cluster), "cluster.nodes=2", "checkpoint.every=1")
    assert "Restart 1 of 3" in runner.err
    assert "Resuming after step 2" in runner.err
    run.assert_close_run(runner.train(*UNEVEN, name="local"))


def test_critic_reference_and_reward_apart_give_the_same_run_and_checkpoints(runner, cluster, model_folder):
    ppo = [*ADAM, "algorithm=ppo", "algorithm.critic.warmup_steps=1", "algorithm.critic.lr=0.01"]
    apart = [*joining(cluster), "cluster.apart.critic=2", "cluster.apart.reference=1", "cluster.apart.reward=1"]
    runner.train(*ppo, "train.steps=1")
    runner.launch(*ppo, *apart, "train.steps=2")
    run = runner.launch(*ppo, *apart, "cluster.nodes=2", "train.steps=3")
    assert (run.path / "checkpoints/step-3/state-critic").is_dir()
    usual = {"epochs": 2, "mini_batches": 2, "beta": 0.01, "estimator": "k1", "kl_in_reward": True, "gae_lambda": 0.95}
    oracle = Oracle(advantage="reward", whiten=True, critic="separate", warmup_steps=1, **usual)
    oracle.check(runner.train(*ppo, "train.steps=4"), model_folder)
    assert "has no critic" in runner.error(*apart)


def test_a_teacher_apart_gives_the_same_run(runner, cluster):
    given = [
        *ADAM,
        "algorithm=on_policy_distill",
        f"algorithm.teacher.path={tiny.save('qwen2', runner.path / 'other')}",
    ]
    apart = runner.launch(*given, *joining(cluster), "cluster.apart.teacher=1")
    apart.assert_close_run(runner.train(*given, name="alone"))


def test_asking_for_more_than_there_is_gives_both_numbers(runner, cluster):
    for settings, expected in [
        (["cluster.gpus_per_node=4"], "4 in all, but the Ray cluster has 0"),
        (["cluster.nodes=3"], "3 x 1 CPUs, 3 in all, but the Ray cluster has 6 (3, 3 on its nodes)"),
        (
            ["generator.placement=own", "generator.engines=6"],
            "has 6 (3, 3 on its nodes), of which the run's other parts take 1",
        ),
    ]:
        launch = runner.start(*joining(cluster), *settings)
        assert launch.wait() == 1
        assert expected in launch.err


def test_a_submitted_job_has_engines_of_its_own_and_loses_no_sample_with_one(runner, head):
    settings = [*dying(runner), *ADAM, "train.steps=3"]
    whole = runner.train(*settings, name="whole")
    lay_fuses(runner, whole.samples()[16]["label"])
    (folder := runner.path / "work").mkdir()
    (runner.path / "game.py").rename(folder / "game.py")
    (folder / "game.py").write_text((folder / "game.py").read_text().replace("__file__", repr(f"{runner.path}/x")))
    settings = [each.replace(f"{runner.path}/game.py", "game.py") for each in settings]
    submit = [RAY, "job", "submit", "--address", f"http://{head.webui_url}", "--working-dir", folder, "--"]
    command = runner.command(*settings, "cluster=ray", "generator.placement=own")
    done = subprocess.run([*submit, *command], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout
    assert "An engine's actor died" in done.stdout
    runner.folder().assert_close_run(whole)
    done = subprocess.run([*submit, *command, "output_dir=here"], capture_output=True, text=True, timeout=400)
    assert "which Ray deletes" in done.stdout


def test_a_ray_of_the_runs_own_saves_at_a_signal(runner):
    launch = runner.start("cluster=ray", "cluster.processes=2", "train.steps=100000")
    wait_until(lambda: (runner.path / "run/samples.jsonl").exists() and len(runner.folder().steps()) > 1)
    os.kill(launch.pid, signal.SIGTERM)
    assert launch.wait() == 143, launch.err
    assert runner.folder().checkpoints() == [f"step-{len(runner.folder().steps())}"]


SEEING = """
import os
def score(completions):
    seen = [os.environ.get(name) for name in ("HF_TOKEN", "NCCL_DEBUG", "MY_SETTING", "OF_THE_SHELL", "NCCL_ALGO")]
    assert [seen[0][::-1], *seen[1:]] == ["1terces_a_si_siht_fh", "WARN", "mine", None, "Ring"], seen
    assert "NCCL_SOCKET_IFNAME" not in os.environ  # two ranks choose loopback, which would cut off another node's actor
    return [len(text) for text in completions]
"""


@pytest.mark.parametrize("placement", [[], ["cluster.processes=2", "cluster.apart.reward=1"]])
def test_the_commands_variables_reach_ranks_and_actors_but_no_file(runner, monkeypatch, placement):
    token = "hf_this_is_a_secret1"
    variables = {
        "HF_TOKEN": token,
        "NCCL_DEBUG": "WARN",
        "MY_SETTING": "mine",
        "OF_THE_SHELL": "1",
        "NCCL_ALGO": "Tree",
    }
    runner.set_reward(SEEING)
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    with ray_cluster(1, include_dashboard=False) as cluster:
        settings = [*joining(cluster), "cluster.variables=[MY_SETTING]", "train.steps=1", *placement]
        runner.launch(*settings, before=f"import os; os.environ.update({variables})")
        folders = [runner.path, Path(cluster.head_node.get_session_dir_path())]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if token.encode() in path.read_bytes()] == []
