"""Every offline algorithm from the rows' own text, a sequence at a time, with whole logits and none of rlhf's code.

An objective takes a network and rows, and gives each metric as a list of the numbers whose mean it is.
"""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

from support import oracle, tiny
from support.online_oracle import EPS, LR, load

_TOKENIZER = tiny.tokenizer()


def ids(text):
    return _TOKENIZER.encode(text, add_special_tokens=False)


def asked(prompt, is_bare=False):
    return ids(f"<s>{prompt}" if is_bare else f"<s><|user|>{prompt}</s><|assistant|>")


def reply_logprobs(network, prompt, reply):
    """A reply that is a tuple of token ids is taken as it is."""
    token_ids = ids(f"{reply}</s>") if isinstance(reply, str) else list(reply)
    return oracle.logprobs(network, asked(prompt), token_ids).double()


frozen_logprobs = functools.lru_cache(torch.no_grad()(reply_logprobs))


def won(difference):
    return 0.5 if abs(difference) <= 1e-4 else float(difference > 0)


def _trained_turns(row, is_last_alone):
    """Each as the tokens before it and its own."""
    turns, text = [], "<s>"
    for message in row["messages"]:
        text += f"<|{message['role']}|>"
        if message["role"] == "assistant":
            turns.append((ids(text), ids(f"{message['content']}</s>")))
        text += f"{message['content']}</s>"
    return turns[-1:] if is_last_alone else turns


@dataclass
class Imitation:
    is_last_alone: bool = False
    teacher: Any = None
    coef: float = 0.4

    def __call__(self, network, rows):
        found = defaultdict(list)
        for row in rows:
            for before, own in row.get("pieces") or _trained_turns(row, self.is_last_alone):
                student = oracle.distributions(network, before, own)
                loss = -student[range(len(own)), own]
                if self.teacher is None:
                    found["entropy"] += -(student.exp() * student).sum(1)
                else:
                    taught = oracle.distributions(self.teacher, before, own)[:, : student.shape[1]].detach().softmax(1)
                    soft = -(taught * student).sum(1)
                    found["data_loss"] += loss
                    found["teacher_loss"] += soft
                    loss = (1 - self.coef) * loss + self.coef * soft
                found["loss"] += loss
        return found


@dataclass
class Preference:
    reference: Any
    loss: str = "dpo"
    beta: float = 0.1
    smoothing: float = 0
    gamma: float = 0
    average: bool = False
    sft_coef: float = 0

    def ratio(self, logprobs, prompt, reply):
        if self.loss not in ("simpo", "orpo"):
            logprobs = logprobs - frozen_logprobs(self.reference, prompt, reply)
        return logprobs.mean() if self.average else logprobs.sum()

    def __call__(self, network, rows):
        sides = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
        logprobs = [reply_logprobs(network, *side) for side in sides]
        ratios = torch.stack([self.ratio(own, *side) for own, side in zip(logprobs, sides, strict=True)])
        chosen, rejected, imitation = ratios[::2], ratios[1::2], torch.stack([-own.mean() for own in logprobs[::2]])
        lead = torch.tensor([row["chosen_reward"] - row["rejected_reward"] for row in rows], dtype=torch.float64)
        return {
            "loss": list(self.losses(chosen, rejected, lead) + self.sft_coef * imitation),
            "accuracy": list(map(won, chosen - rejected)),
            "chosen_reward": list(self.beta * chosen),
            "rejected_reward": list(self.beta * rejected),
            "chosen_loss": list(imitation),
        }

    def losses(self, chosen, rejected, lead):
        z, p = self.beta * (chosen - rejected) - self.gamma, lead.sigmoid()
        match self.loss:
            case "dpo" | "simpo":
                return -(1 - self.smoothing) * logsigmoid(z) - self.smoothing * logsigmoid(-z)
            case "ipo":
                return (chosen - rejected - 0.5 / self.beta) ** 2
            case "rcdpo":
                return -p * logsigmoid(z) - (1 - p) * logsigmoid(-z)
            case "rpo":
                return p * (p / z.sigmoid()).log() + (1 - p) * ((1 - p) / (-z).sigmoid()).log()
            case "rebel":
                return (z - lead) ** 2
            case "kto_pair":
                above, below = (side.mean().clamp(min=0).detach() for side in (rejected, chosen))
                return 1 - ((self.beta * (chosen - above)).sigmoid() + (self.beta * (below - rejected)).sigmoid()) / 2
            case "orpo":
                return -self.beta * logsigmoid(chosen.exp().logit() - rejected.exp().logit())


@dataclass
class Unpaired:
    reference: Any
    weights: tuple = (1, 1)  # of a bad and of a good reply

    def ratio(self, network, prompt, reply):
        return (reply_logprobs(network, prompt, reply) - frozen_logprobs(self.reference, prompt, reply)).sum()

    def __call__(self, network, rows):
        others = zip(rows, [*rows[1:], rows[0]], strict=True)
        drift = [self.ratio(network, row["prompt"], other["completion"]).item() for row, other in others]
        point, found = max(0, sum(drift) / len(drift)) if rows[1:] else 0, defaultdict(list)
        for row in rows:
            lead = (self.ratio(network, row["prompt"], row["completion"]) - point) * (1 if row["label"] else -1)
            found["loss"].append(self.weights[row["label"]] * (1 - (0.1 * lead).sigmoid()))
            found["accuracy"].append(won(lead))
        return found


class Scorer(nn.Module):
    def __init__(self, body, weight, bias):
        super().__init__()
        self.body, self.weight = body, nn.Parameter(weight)
        self.bias = None if bias is None else nn.Parameter(bias)

    @staticmethod
    def start(folder, is_by_step=False):
        body = load(folder).base_model
        return Scorer(body, torch.zeros(body.config.hidden_size), torch.zeros(()) if is_by_step else None)

    @staticmethod
    def saved(folder, is_by_step=False):
        kind = AutoModelForTokenClassification if is_by_step else AutoModelForSequenceClassification
        network = kind.from_pretrained(folder, attn_implementation="eager")
        head = network.score if hasattr(network, "score") else network.classifier
        if is_by_step:
            return Scorer(network.base_model, head.weight[1] - head.weight[0], head.bias[1] - head.bias[0])
        return Scorer(network.base_model, head.weight[0], None)

    def forward(self, token_ids):
        scores = self.body(input_ids=torch.tensor([token_ids])).last_hidden_state[0] @ self.weight
        return scores if self.bias is None else scores + self.bias

    def of_reply(self, prompt, reply, is_bare=False):
        return self(ids(f"<s>{prompt}{reply}") if is_bare else asked(prompt) + ids(f"{reply}</s>"))[-1]

    def of_steps(self, prompt, steps, is_bare=False, separator="\n"):
        parts = [asked(prompt, is_bare), *(ids(step) + ids(separator) for step in steps)]
        ends = list(itertools.accumulate(map(len, parts)))[1:]
        return self(list(itertools.chain(*parts)))[[end - 1 for end in ends]]


@dataclass
class Ranking:
    is_eurus: bool = False
    margin: float = 0
    centre_coef: float = 0
    is_bare: bool = False

    def __call__(self, network, rows):
        found = defaultdict(list)
        for row in rows:
            better, worse = (network.of_reply(row["prompt"], row[s], self.is_bare) for s in ("chosen", "rejected"))
            loss = (1 + (worse - better + row.get("margin", self.margin)).exp()).log()
            loss = loss - self.is_eurus * (logsigmoid(better) + logsigmoid(-worse))
            found["loss"].append(loss + self.centre_coef * (better + worse) ** 2)
            found["accuracy"].append(((better - worse).sign() + 1) / 2)
            found["chosen_score"].append(better)
            found["rejected_score"].append(worse)
        return found


def labelling(network, rows):
    found = defaultdict(list)
    for row in rows:
        if "labels" in row:
            scores, labels = network.of_steps(row["prompt"], row["completions"]), row["labels"]
            verdicts = [*(scores >= 0).tolist(), False], [*(label >= 0.5 for label in labels), False]
            found["first_mistake_accuracy"].append(verdicts[0].index(False) == verdicts[1].index(False))
        else:
            scores, labels = [network.of_reply(row["prompt"], row["completion"])], [row["label"]]
        for score, label in zip(scores, labels, strict=True):
            good, bad = torch.stack([score, torch.zeros(())]).log_softmax(0)
            found["loss"].append(-label * good - (1 - label) * bad)
            found["accuracy"].append(0.5 if score == 0 else (score > 0) == (label >= 0.5))
    return found


def _trained(network):
    return [weight for weight in network.parameters() if weight.requires_grad]


class Student:
    """A plain model under Adam."""

    def __init__(self, network, objective):
        self.network, self.objective = network, objective
        self._first = self._flat(network)
        self._adam = torch.optim.AdamW(_trained(network), lr=LR, eps=EPS, weight_decay=0)

    @staticmethod
    def _flat(network):
        return nn.utils.parameters_to_vector(_trained(network)).detach()

    def update(self, rows):
        found = self.objective(self.network, rows)
        self._adam.zero_grad()
        torch.stack(found["loss"]).mean().backward()
        norm = nn.utils.clip_grad_norm_(_trained(self.network), 1)
        self._adam.step()
        return _means([found]) | {"grad_norm": norm.item()}

    @torch.no_grad()
    def evaluate(self, rows, batch_size):
        batches = [self.objective(self.network, rows[at : at + batch_size]) for at in range(0, len(rows), batch_size)]
        return {f"eval/{name}": mean for name, mean in _means(batches).items()}

    def assert_ends_as(self, end):
        assert oracle.relative_error(self._flat(end) - self._first, self._flat(self.network) - self._first) < 1e-3


@torch.no_grad()
def _means(batches):
    numbers = {name: [float(number) for batch in batches for number in batch[name]] for name in batches[0]}
    return {name: sum(own) / len(own) for name, own in numbers.items()}


def assert_line(line, expected):
    assert {name: line[name] for name in expected} == pytest.approx(expected, rel=2e-4, abs=2e-5)


def groups_of(run, step):
    samples = [sample for sample in run.samples() if sample["step"] == step]
    return [list(group) for _, group in itertools.groupby(samples, lambda sample: sample["group"])]


def check(run, network, objective, rows, held_out=(), end=None, batch_size=4):
    """Of the run it takes only which rows each step had. `end` is by default its `model/`."""
    student = Student(network, objective)
    for line in run.lines():
        if "loss" in line:
            places = [int(group[0]["origin"].rpartition(" ")[2]) - 1 for group in groups_of(run, line["step"])]
            assert_line(line, student.update([rows[place] for place in places]))
        else:
            assert_line(line, student.evaluate(held_out, batch_size))
    if end is None and isinstance(network, Scorer):
        end = Scorer.saved(run.path / "model", network.bias is not None)
    student.assert_ends_as(end or AutoModelForCausalLM.from_pretrained(run.path / "model"))
