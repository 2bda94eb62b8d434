"""What the scripts behind docs/results.md share: running a seed, sampling in plain transformers, and drawing curves.

Runs are kept in `--folder`, so a script that is started again goes on where it was. After changing a setting,
give a new folder.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
import workloads  # noqa: F401  It turns the Hub's telemetry off.
from transformers import AutoModelForCausalLM

Lines = list[dict[str, Any]]
Curve = tuple[list[int], list[float]]
Panel = Mapping[str, Sequence[Curve]]  # a curve for each seed, by their label


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options.add_argument("--folder", type=Path, default=Path("outputs/results"), help="of the runs and the picture")
    return options


def python(*arguments: object) -> None:
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if (done := subprocess.run(command, capture_output=True, text=True, env=environment)).returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")


def train(folder: Path, *settings: str) -> Lines:
    """Runs the command line, prints how long its steps and evaluations took, and returns its metrics."""
    python("-m", "rlhf.run", *settings, f"output_dir={folder}")
    lines = read_jsonl(folder / "metrics.jsonl")
    seconds = sum(line.get("time/step", 0) + line.get("time/eval", 0) for line in lines)
    print(f"{folder.name}: {seconds / 60:.1f} minutes, with {torch.get_num_threads()} thread(s)", flush=True)
    return lines


def read_jsonl(path: Path) -> Lines:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def write_jsonl(path: Path, rows: Lines) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def curve(lines: Lines, metric: str) -> Curve:
    logged = [line for line in lines if line.get(metric) is not None]
    return [line["step"] for line in logged], [line[metric] for line in logged]


def show(title: str, figures: Mapping[str, float]) -> None:
    print(f"  {title}: " + ", ".join(f"{name} {value:.3f}" for name, value in figures.items()), flush=True)


def load(path: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)


def chat_ids(tokenizer: Any, question: str) -> list[int]:
    return tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True).input_ids


def replies(
    model: Any, prompts: list[list[int]], tokens: int, is_greedy: bool = False, seed: int = 0
) -> list[list[int]]:
    """Samples a reply to each prompt with `generate`. One that ends has its end token."""
    torch.manual_seed(seed)
    end, found = model.config.eos_token_id, []
    sampling = {"do_sample": False} if is_greedy else {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    for start in range(0, len(prompts), 32):
        width = max(map(len, batch := prompts[start : start + 32]))
        ids = torch.tensor([[end] * (width - len(prompt)) + prompt for prompt in batch])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch])
        drawn = model.generate(ids, attention_mask=mask, max_new_tokens=tokens, pad_token_id=end, **sampling)
        found += [row[: row.index(end) + 1] if end in row else row for row in drawn[:, width:].tolist()]
    return found


def distributions(model: Any, prompt: list[int], reply: list[int]) -> torch.Tensor:
    """Returns the log-probs of the whole vocabulary at each of the reply's tokens."""
    return model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0].log_softmax(-1)


def logprobs(model: Any, prompt: list[int], reply: list[int]) -> torch.Tensor:
    return distributions(model, prompt, reply)[range(len(reply)), reply]


def draw(path: Path, panels: Mapping[str, Panel]) -> None:
    """Draws the panels side by side, with a colour for each label and a line for each seed."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rlhf"})
    figure, (row,) = plt.subplots(1, len(panels), figsize=(4.5 * len(panels), 3), layout="constrained", squeeze=False)
    for axes, (title, panel) in zip(row, panels.items(), strict=True):
        for number, (label, curves) in enumerate(panel.items()):
            for seed, (steps, values) in enumerate(curves):
                style = {"linestyle": "--" if number else "-", "marker": "o" if len(steps) < 10 else None, "ms": 3}
                axes.plot(steps, values, color=f"C{number}", lw=1.2, label=None if seed else label, **style)
        axes.set(title=title, xlabel="Step")
        axes.spines[["top", "right"]].set_visible(False)
        if len(panel) > 1:
            axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})
    print(f"The picture is {path}.")
