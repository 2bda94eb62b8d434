import os
import signal

import pytest

from support.engines import notes, tidy
from support.processes import wait_until


@pytest.mark.ray
def test_a_signal_closes_the_environments_in_a_ray_actor(runner):
    launch = runner.start(*tidy(runner, on_step="time.sleep(999)"), "cluster=ray")
    wait_until(lambda: notes(runner, "stepped") == [16])
    os.kill(launch.pid, signal.SIGTERM)
    assert launch.wait() == 143, launch.err
    assert notes(runner, "closed", "disconnected") == [16, 1]
