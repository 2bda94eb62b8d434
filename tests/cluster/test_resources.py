from types import SimpleNamespace

import pytest

from rlhf.cluster.resources import NodeResources, visibility
from rlhf.errors import UserError
from support.settings import job


@pytest.mark.parametrize(
    ("environment", "is_rocm", "expected"),
    [
        ({}, False, {"CUDA_VISIBLE_DEVICES": "1,2"}),
        ({"CUDA_VISIBLE_DEVICES": "7, GPU-b,4"}, False, {"CUDA_VISIBLE_DEVICES": "GPU-b,4"}),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6"}, True, {"HIP_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1,2"}),
        ({"HIP_VISIBLE_DEVICES": "4,5,6"}, True, {"HIP_VISIBLE_DEVICES": "5,6", "CUDA_VISIBLE_DEVICES": "5,6"}),
    ],
)
def test_an_engine_sees_its_own_among_our_gpus(environment, is_rocm, expected):
    assert visibility([1, 2], environment, is_rocm) == expected


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_engines_lie_on_their_owners_gpus_or_on_the_spare_ones_of_its_node(eight_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    resources = NodeResources(SimpleNamespace(size=8, each=lambda work: work()))

    def places(*given):
        return [(owner, new.args[0]["CUDA_VISIBLE_DEVICES"]) for owner, new in resources.place_engines(*given)]

    assert places(4, 2, True) == [(0, "0,1"), (2, "2,3"), (4, "0,1"), (6, "2,3")]
    assert places(4, 2, False) == [(0, "4,5"), (2, "6,7"), (4, "4,5"), (6, "6,7")]
    with pytest.raises(UserError, match="need 12, but there are 8"):
        places(6, 2, False)
    with pytest.raises(UserError, match="leave some of the trainer's 8"):
        places(2, 2, True)


def test_a_time_limit_is_never_misread(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text(
        "defaults: [cluster: slurm]\ncluster: {gpus_per_node: 8, time: 12:00:00}"
    )
    with pytest.raises(UserError, match="base 60"):
        job(f"recipe={recipe}")
    recipe.write_text(recipe.read_text().replace("12:00:00", "'1-12:00:00'"))
    assert [job(f"recipe={recipe}", *more).cluster.time for more in ([], ["cluster.time=12:00:00"])] == [2160, 720]
    with pytest.raises(UserError, match="need 10 GPUs or more, but the job would have 8"):
        job(f"recipe={recipe}", "algorithm=ppo", "cluster.apart.critic=2")


def test_engines_of_their_own_get_half_a_node_by_default(eight_gpus):
    assert [job().processes, job("algorithm.max_staleness=1").processes] == [8, 4]
    with pytest.raises(UserError, match="the trainer takes all 8"):
        job("generator.placement=own", "cluster.processes=8")
    with pytest.raises(UserError, match="placement=own"):
        job("generator.placement=shared", "algorithm.max_staleness=1")
