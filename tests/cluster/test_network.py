"""Two nodes in network namespaces of their own, each of whose names resolves to 127.0.1.1 on itself, as on Debian."""

import os
import shlex
import subprocess

import pytest

from support.layouts import UNEVEN
from support.processes import wait_until

pytestmark = pytest.mark.slurm  # for its session's iproute2 and isolation

NODE = """
printf '127.0.0.1 localhost\\n127.0.1.1 node{rank}\\n10.77.0.{other} node{other_rank}\\n' > hosts{rank}
mount --bind hosts{rank} /etc/hosts && hostname node{rank} && ip link set lo up && touch ready{rank}
until ip link show cable{rank} >/dev/null 2>&1; do sleep 0.1; done
ip address add 10.77.0.{own}/24 dev cable{rank} && ip link set cable{rank} up && exec {command}
"""


def test_ranks_on_two_nodes_reach_each_other(runner):
    nodes = []
    try:
        for rank in range(2):
            place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "node0", "MASTER_PORT": 29500}
            environment = os.environ | {name: str(value) for name, value in place.items()}
            del environment["GLOO_SOCKET_IFNAME"]
            command = shlex.join(runner.command(*UNEVEN))
            script = NODE.format(rank=rank, other_rank=1 - rank, own=1 + rank, other=2 - rank, command=command)
            nodes.append(
                subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sh", "-c", script], env=environment)
            )
            wait_until((runner.path / f"ready{rank}").exists)
        cable = f"ip link add cable0 netns {nodes[0].pid} type veth peer name cable1 netns {nodes[1].pid}"
        subprocess.run(cable.split(), check=True)
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    runner.folder().assert_close_run(runner.train(*UNEVEN, name="alone"))
