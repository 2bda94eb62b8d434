"""One side of the offline benchmark: python offline_sides.py SIDE ALGORITHM MODEL ROWS.jsonl FOLDER STEPS [SETTING…]"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import workloads

Outcome = tuple[list[float], list[float], list[float], int, dict[str, torch.Tensor]]


def rlhf_side(algorithm: str, model: str, rows: Path, folder: Path, steps: int, *overrides: str) -> Outcome:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    from rlhf import run

    settings = {
        "algorithm": algorithm,
        "model.path": model,
        "data.train": rows,
        "train.batch_size": len(rows.read_text().splitlines()),
        "train.steps": steps,
        "optimizer.lr": workloads.LEARNING_RATE,
        "output_dir": folder / "run",
    }
    if status := run.main([*(f"{key}={value}" for key, value in settings.items()), *overrides]):
        sys.exit(status)
    peak_bytes = workloads.peak_bytes()
    lines = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    dcp_to_torch_save(folder / f"run/checkpoints/step-{steps}/state", folder / "state.pt")
    moment = {
        name.removeprefix("exp_avg/").removeprefix("network.").replace("value_head", "score"): tensor
        for name, tensor in torch.load(folder / "state.pt").items()
        if name.startswith("exp_avg/")
    }
    return *([line[name] for line in lines] for name in ("time/step", "loss", "grad_norm")), peak_bytes, moment


def trl_side(algorithm: str, model: str, rows: Path, folder: Path, steps: int, setting: str) -> Outcome:
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    seconds: list[float] = []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds[-1] += time.perf_counter()

    data = Dataset.from_list(list(map(json.loads, rows.read_text().splitlines())))
    number, _, mode = setting.partition(":")
    micro_batch = 1 if mode == "packed" else int(number)
    layout = {
        "": {"train_sampling_strategy": "group_by_length"} if algorithm == "sft" else {},
        "unpadded": {"padding_free": True, "max_length": None},
        "packed": {"packing": True, "max_length": int(number)},  # a step ends with its epoch, after fewer passes
    }[mode]
    kind = {"sft": "SFT", "dpo": "DPO", "reward_model": "Reward"}[algorithm]
    settings = getattr(trl, f"{kind}Config")(
        output_dir=str(folder / "run"),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(data) // micro_batch,
        learning_rate=workloads.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **layout,
    )
    trainer = getattr(trl, f"{kind}Trainer")(model=model, args=settings, train_dataset=data, callbacks=[Stopwatch()])
    trainer.train()
    moment = {name: trainer.optimizer.state[weight]["exp_avg"] for name, weight in trainer.model.named_parameters()}
    losses, norms = (
        [line[name] for line in trainer.state.log_history if name in line] for name in ("loss", "grad_norm")
    )
    return seconds, losses, norms, workloads.peak_bytes(), moment


if __name__ == "__main__":
    side, algorithm, model, rows, folder, steps, *more = sys.argv[1:]
    outcome = {"rlhf": rlhf_side, "trl": trl_side}[side](algorithm, model, Path(rows), Path(folder), int(steps), *more)
    torch.save(
        dict(zip(("seconds", "losses", "norms", "peak_bytes", "moment"), outcome, strict=True)),
        Path(folder, "result.pt"),
    )
