"""Runs the real command line on a tiny model."""

import json
import sys

from safetensors.torch import load_file

from rlhf.run import main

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

    def assert_same_run(self, other):
        assert self.lines() == other.lines()
        assert self.samples() == other.samples()
        theirs = other.weights()
        assert all(weight.equal(theirs[name]) for name, weight in self.weights().items())


class Runner:
    """Ten prompts, and a reward for the share of digits in six tokens."""

    def __init__(self, model_folder, path, capsys):
        self.path = path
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

    def arguments(self, *overrides, name="run"):
        chooses_reward = any(o.startswith("reward=") and "function" not in o for o in overrides)
        defaults = {k: v for k, v in self._defaults.items() if not (chooses_reward and k.startswith("reward"))}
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

    def folder(self, name="run"):
        return Folder(self.path / name)

    def error(self, *overrides, name="run"):
        """The message of a run that must fail. It must be short, and show none of our own frames."""
        assert self.main(self.arguments(*overrides, name=name)) == 1
        message = self.err.partition("Error: ")[2]
        assert 1 <= len(message.splitlines()) <= 8, self.err
        assert "src/rlhf" not in message
        return message
