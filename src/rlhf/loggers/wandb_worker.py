"""The subprocess of `WandbLogger`, and the only code that imports wandb.

It reads JSON lines from stdin: first how to start, then one for each step, and last the run's exit code. It answers the
first and the last on stdout, or ends with an answer that holds an error.
"""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_SECONDS_TO_START = 30.0
_SECONDS_AS_ORPHAN = 10.0


def _serve(messages: Iterator[dict[str, Any]], answer: Callable[..., None]) -> None:
    """Starts a wandb run, offline if the server can't be used, and logs each message to it."""
    setup = next(messages)
    threading.Thread(target=_exit_when_orphaned, args=(setup["trainer_pid"],), daemon=True).start()
    import wandb

    settings = wandb.Settings(
        console="off",
        silent=True,
        # These would record the machine, the git remote and the code, any of which may hold a secret.
        x_disable_meta=True,
        x_save_requirements=False,
        disable_git=True,
        save_code=False,
        symlink=False,  # or syncing the folder would find the latest run twice
        x_stats_pid=setup["trainer_pid"],
        init_timeout=min(_SECONDS_TO_START, setup["seconds"] / 4),
        finish_timeout=setup["seconds"],
        finish_timeout_raises=True,
    )
    arguments, online_error = setup["arguments"] | {"resume": "allow", "allow_val_change": True}, None
    try:
        run = wandb.init(**arguments, settings=settings)
    except Exception as error:
        wandb.teardown()  # the service still holds the run's id
        run, online_error = wandb.init(**arguments, mode="offline", settings=settings), _first_line(error)
    answer(online_error=online_error, is_offline=run.offline, url=None if run.offline else run.url)
    # wandb's own step can't go back to a checkpoint: it would drop the steps that are logged again.
    run.define_metric("step", hidden=True)
    run.define_metric("*", step_metric="step")
    exit_code = 1  # unless the trainer lives to say otherwise
    for message in messages:
        if "exit_code" in message:
            exit_code = message["exit_code"]
            break
        if rows := message["rows"]:
            cells = [[message["metrics"]["step"], *row.values()] for row in rows]
            message["metrics"]["samples"] = wandb.Table(columns=["step", *rows[0]], data=cells)
        run.log(message["metrics"])
    run.finish(exit_code)
    wandb.teardown()
    answer()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _exit_when_orphaned(trainer_pid: int) -> None:
    """Ends this process soon after the trainer's, even if wandb hangs."""
    while os.getppid() == trainer_pid:
        time.sleep(1)
    time.sleep(_SECONDS_AS_ORPHAN)
    os._exit(1)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # a scheduler signals every process, and the trainer has yet to save
    # The library must neither read a key from the trainer's lines nor print among the answers.
    lines, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)

    def answer(**fields: object) -> None:
        with suppress(OSError):
            print(json.dumps(fields), file=answers, flush=True)

    try:
        _serve((json.loads(line) for line in lines if line.endswith(b"\n")), answer)
    except Exception as error:
        answer(error=_first_line(error))
    os._exit(0)  # wandb's exit hook waits for a service that may be hung


if __name__ == "__main__":
    main()
