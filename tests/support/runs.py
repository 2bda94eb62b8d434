"""Runs the real command line on a tiny model."""

import json
import math
import sys
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from rlhf.run import main
from support.offline import ROWS
from support.oracle import relative_error
from support.processes import Launch
from support.replay import ADAM

REWARD = """
def score(completions, **_):
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _refuse(constant):
    raise ValueError(f"{constant} is not strict JSON")


def read_jsonl(path):
    return [json.loads(line, parse_constant=_refuse) for line in path.read_text().splitlines()]


class Folder:
    def __init__(self, path):
        self.path = path

    def lines(self):
        """metrics.jsonl, less the times."""
        lines = read_jsonl(self.path / "metrics.jsonl")
        return [{name: value for name, value in line.items() if not name.startswith("time/")} for line in lines]

    def steps(self):
        return [line for line in self.lines() if "loss" in line]

    def samples(self):
        return read_jsonl(self.path / "samples.jsonl")

    def weights(self):
        return load_file(self.path / "model" / "model.safetensors")

    def checkpoints(self):
        return sorted(path.name for path in (self.path / "checkpoints").glob("*"))

    def state(self, step=None):
        """A checkpoint's tensors, by default the last one's, read by torch alone."""
        folder = self.path / f"checkpoints/step-{step or self.steps()[-1]['step']}/state"
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries.items()}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(tensors, checkpoint_id=folder, no_dist=True)
        return tensors

    def assert_close_run(self, other):
        """The same responses, and the rest within rounding. Adam's first moment is a sum of the gradients."""
        assert self.samples() == other.samples()
        for ours, theirs in zip(self.lines(), other.lines(), strict=True):
            assert ours.pop("sampler_gap", 0) < 1e-4
            theirs.pop("sampler_gap", None)
            for name in [name for name in ours if name.endswith("train_tokens")]:  # they depend on the split
                del ours[name], theirs[name]
            ours, theirs = ({k: math.nan if v is None else v for k, v in line.items()} for line in (ours, theirs))
            assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6, nan_ok=True)
        ours, theirs = self.state(), other.state()
        assert {key: tensor.dtype for key, tensor in ours.items()} == dict.fromkeys(theirs, torch.float32)
        for part in ("weight/", "exp_avg/", "exp_avg_sq/", "step/"):
            keys = [key for key in theirs if key.startswith(part)]
            assert relative_error(*(torch.cat([s[key].flatten() for key in keys]) for s in (ours, theirs))) < 1e-4
        torch.testing.assert_close(self.weights(), other.weights(), rtol=1e-4, atol=1e-5)

    def assert_same_run(self, other):
        assert self.lines() == other.lines()
        assert self.samples() == other.samples()
        theirs = other.weights()
        assert all(weight.equal(theirs[name]) for name, weight in self.weights().items())


class Runner:
    """Ten prompts, and a reward for the share of digits in six tokens. An offline algorithm gets ten rows instead."""

    def __init__(self, model_folder, path, capsys):
        self.path = path
        self.launches = []
        self._capsys = capsys
        self.data = write_jsonl(
            path / "data.jsonl", [{"prompt": f"Count to {n}" + "!" * n, "answer": n} for n in range(10)]
        )
        self.reward = path / "reward.py"
        self.set_reward(REWARD)
        self._defaults = {
            "model.path": model_folder,
            "data.train": self.data,
            "reward": "function",
            "reward.function.path": f"{self.reward}:score",
            "generator.max_new_tokens": 6,
            "algorithm.group_size": 4,
            "train.batch_size": 4,
            "train.steps": 2,
            "optimizer.lr": 1e-3,
        }

    def set_reward(self, source):
        self.reward.write_text(source)

    def rows(self, algorithm):
        path = self.path / f"{algorithm}-rows.jsonl"
        return path if path.exists() else write_jsonl(path, ROWS[algorithm])

    def arguments(self, *overrides, name="run"):
        chooses_reward = any(o.startswith("reward=") and "function" not in o for o in overrides)
        defaults = {k: v for k, v in self._defaults.items() if not (chooses_reward and k.startswith("reward"))}
        if {"algorithm=generate", "algorithm=score", "algorithm=label_steps", "algorithm=evaluate"} & set(overrides):
            del defaults["algorithm.group_size"], defaults["train.steps"]
        for algorithm in ROWS.keys() & {override.removeprefix("algorithm=") for override in overrides}:
            defaults = {k: v for k, v in defaults.items() if k.startswith(("model", "train", "optimizer"))}
            defaults["data.train"] = self.rows(algorithm)
        typed = {override.partition("=")[0] for override in overrides}
        return [
            f"output_dir={self.path / name}",
            *(f"{k}={v}" for k, v in defaults.items() if k not in typed),
            *overrides,
        ]

    def command(self, *overrides, name="run"):
        return [sys.executable, "-m", "rlhf.run", *self.arguments(*overrides, name=name)]

    def main(self, arguments):
        self._capsys.readouterr()
        status = main(arguments)
        self.out, self.err = self._capsys.readouterr()
        return status

    def train(self, *overrides, name="run"):
        assert self.main(self.arguments(*overrides, name=name)) == 0, self.err
        return self.folder(name)

    def learn(self, algorithm, *overrides, rows=None, name="run", train=None):
        """Four steps of an offline algorithm, whose third is short, between evaluations on its first five rows."""
        data = write_jsonl(self.path / f"{name}.jsonl", rows) if rows else self.rows(algorithm)
        given = [f"data.train={data}", f"data.eval={data}", "data.eval_rows=5", "train.steps=4", *ADAM]
        given += ["model.gradient_checkpointing=false", *overrides]  # recomputing doubles a tiny model's time
        return (train or self.train)(f"algorithm={algorithm}", *given, name=name)

    def start(self, *overrides, name="run", before=""):
        """In processes of its own. `before` is code to run first, whose effect the ranks inherit."""
        self.launches.append(Launch(self.arguments(*overrides, name=name), self.path, before))
        return self.launches[-1]

    def launch(self, *overrides, name="run", before=""):
        launch = self.start(*overrides, name=name, before=before)
        assert launch.wait() == 0, launch.err
        self.err = launch.err
        return self.folder(name)

    def folder(self, name="run"):
        return Folder(self.path / name)

    def error(self, *overrides, name="run"):
        """The message of a run that must fail. It must be short, and show none of our own frames."""
        assert self.main(self.arguments(*overrides, name=name)) == 1
        message = self.err.partition("Error: ")[2]
        assert 1 <= len(message.splitlines()) <= 8, self.err
        assert "src/rlhf" not in message
        return message
