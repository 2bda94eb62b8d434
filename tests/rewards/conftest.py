import functools
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from rlhf.config.composition import Composition
from rlhf.config.groups import Groups
from rlhf.config.validation import validate_rewards
from rlhf.rewards.external import caller
from rlhf.rewards.weighted import WeightedRewards
from support.servers import Server
from support.settings import CLOCK, SUPPLIES, job


@functools.cache
def _one_rank():
    return job().cluster.ranks()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(caller, "FIRST_WAIT_SECONDS", 0.001)
    for variable in ("RLHF_REWARD_TOKEN", "OPENAI_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    with ExitStack() as servers:
        yield lambda *answers: servers.enter_context(closing(Server(*answers)))


@pytest.fixture
def scored():
    """Takes each entry's changes to its kind's defaults, under the kind's name."""

    def scored(responses, sees_images=False, **changes):
        entries = {kind: Groups().defaults({"reward": kind})["reward"][kind] | changes[kind] for kind in changes}
        settings = validate_rewards(Composition({}, {"reward": entries}, data_is_default=False))
        with closing(WeightedRewards(settings, _one_rank(), replace(SUPPLIES, sees_images=sees_images))) as reward:
            reward.check([each.prompt for each in responses])
            return reward.score(responses, CLOCK)

    return scored


@pytest.fixture
def function(tmp_path):
    def function(source, name="f", **changes):
        (tmp_path / "mine.py").write_text(source)
        return {"path": f"{tmp_path}/mine.py:{name}", **changes}

    return function
