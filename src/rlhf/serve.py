"""Serves rewards over OpenRLHF's HTTP protocol: python -m rlhf.serve reward=math"""

import argparse
import logging
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from rlhf.config.command_line import compose_rewards
from rlhf.config.composition import Composition
from rlhf.config.groups import Groups
from rlhf.config.help import describe_rewards
from rlhf.errors import UserError, require
from rlhf.process_log import exit_status

log = logging.getLogger("rlhf")

_TOKEN_VARIABLE = "RLHF_REWARD_TOKEN"


def main(arguments: Sequence[str]) -> int:
    """Runs the command with these arguments, and returns its exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    parser = argparse.ArgumentParser(
        "python -m rlhf.serve",
        description="Serves rewards at /get_reward. "
        f"If {_TOKEN_VARIABLE} is set, requests must carry it as a bearer token.",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("settings", nargs="*", metavar="key=value", help="reward=... and its keys, as in rlhf.run")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=5000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--max-request-mb", type=int, default=16, metavar="N", help="larger ones are refused (default: %(default)s)"
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this, for the rewards given")
    return exit_status(partial(_start, parser, parser.parse_intermixed_args(arguments)))


def _start(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    """Prints the help, or makes the checks that need no torch and then serves."""
    composition = compose_rewards(flags.settings)
    if flags.help:
        print(parser.format_help(), describe_rewards(composition, Groups()), sep="\n")
        return
    composition.check_complete()
    if not composition.values["reward"]:
        raise UserError("reward: there is nothing to serve. Choose one, such as reward=math.")
    if flags.max_request_mb < 1:
        raise UserError("--max-request-mb must be 1 or more.")
    for package in ("starlette", "uvicorn"):
        require(package, "serve", "rlhf.serve")
    with _listener(flags.host, flags.port) as listener:
        _serve(composition, listener, flags.max_request_mb)


def _listener(host: str, port: int) -> socket.socket:
    if not host or not 0 <= port <= 65535:
        raise UserError("--host must name an address, and --port must be between 0 and 65535.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Can't listen on {host}:{port}: {error.strerror}. Give another --host or --port.") from error


def _serve(composition: Composition, listener: socket.socket, max_request_mb: int) -> None:
    """Loads the rewards, and answers requests until a signal stops the process."""
    # These import torch, which help and mistyped keys shouldn't wait for.
    from torch.distributed import HashStore

    from rlhf.cluster.interruptions import Interruptions
    from rlhf.cluster.rank_info import RankInfo
    from rlhf.cluster.ranks import OneRank
    from rlhf.config.validation import validate_rewards
    from rlhf.rewards.base import RewardContext
    from rlhf.rewards.external.endpoint import is_loopback, read_api_key
    from rlhf.rewards.server import ROUTE, RewardServer
    from rlhf.rewards.weighted import WeightedRewards

    entries, token = validate_rewards(composition), read_api_key(_TOKEN_VARIABLE)
    for name, entry in entries.items():
        if entry.normalize:
            raise UserError(f"reward.{name}.normalize needs a whole step. Set reward.remote.normalize in the run.")
    host, port = listener.getsockname()[:2]
    if not (token or is_loopback(host)):
        log.warning("Anyone who can reach %s may use this server. Set %s to require a token.", host, _TOKEN_VARIABLE)
    ranks = OneRank(RankInfo(), HashStore(), stall_minutes=float("inf"))
    interruptions = Interruptions(allowed=True)
    with closing(WeightedRewards(entries, ranks, RewardContext(None, ranks.device))) as reward:
        reward.load()
        server = RewardServer(reward, token, max_request_mb * 2**20)
        with interruptions.catching_signals(), server.listening(listener):
            log.info(
                "Serving %s at http://%s:%d%s, %s a token, for requests of up to %d MiB.",
                *(", ".join(entries), f"[{host}]" if ":" in host else host, port, ROUTE),
                *("with" if token else "without", max_request_mb),
            )
            while True:
                server.answer_next()
                interruptions.raise_pending()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
