import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rlhf import export
from rlhf.objectives.reductions import by_response
from rlhf.strategies.learner import WrappedModel
from support import tiny
from support.offline import CHATS, LABELLED, PAIRS, SOLUTIONS


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def steps_text(row):
    return f"<s><|user|>{row['prompt']}</s><|assistant|>" + "".join(f"{step}\n" for step in row["completions"])


# The tokenizer pads with the EOS, which also ends every turn.
HELD_OUT = {
    "sft": ("AutoModelForCausalLM", [row["messages"] for row in CHATS[:5]]),
    "reward_model": (
        "AutoModelForSequenceClassification",
        [chat(row["prompt"], row[side]) for row in PAIRS[:5] for side in ("chosen", "rejected")],
    ),
    "classifier": ("AutoModelForSequenceClassification", [chat(r["prompt"], r["completion"]) for r in LABELLED[:5]]),
    "prm": ("AutoModelForTokenClassification", [steps_text(row) for row in SOLUTIONS[:5]]),
}


@pytest.fixture
def last_outputs(monkeypatch):
    """What the trainer last computed for each text, by the places that it was read at."""
    found, call = {}, WrappedModel.__call__

    def recorded(model, batch, temperature):
        scores = call(model, batch, temperature)
        is_scorer = model.model.value_head is not None
        numbers = iter(by_response(scores.values if is_scorer else scores.logprobs, batch))
        for group in batch.groups:
            for branch in group.branches:
                text = tuple(group.sequence(branch)[: -1 if is_scorer else None])
                places = branch.of_targets(np.arange(len(group.prompt_ids) - 1, len(text) - (not is_scorer)))
                found[text] = dict(zip(places, next(numbers).tolist(), strict=True))
        return scores

    monkeypatch.setattr(WrappedModel, "__call__", recorded)
    return found


def test_saved_models_and_adapters_give_the_trainers_scores_in_a_new_process(runner, model_folder, last_outputs):
    gpt2, jobs, expected = tiny.save("gpt2", runner.path / "gpt2"), [], []
    cases = [(algorithm, model_folder, rank) for algorithm in HELD_OUT for rank in (0, 2)]
    for number, (algorithm, start, rank) in enumerate([*cases, ("prm", gpt2, 2)]):
        run = runner.learn(algorithm, f"model.path={start}", f"model.lora.rank={rank}", name=f"run{number}")
        assert export.main([f"{run.path}/checkpoints/step-4", f"out{number}"]) == 0
        for name in ("model.safetensors", "config.json", "tokenizer_config.json"):
            assert Path(f"out{number}", name).read_bytes() == (run.path / "model" / name).read_bytes()
        job = dict(zip(("kind", "texts"), HELD_OUT[algorithm], strict=True)) | {"folder": f"{run.path}/model"}
        own = [job, *[job | {"base": str(start), "adapter": f"{run.path}/adapter"}] * bool(rank)]
        jobs += own
        expected += [dict(last_outputs)] * len(own)
    Path("jobs.json").write_text(json.dumps(jobs))
    subprocess.run([sys.executable, Path(tiny.__file__).with_name("reload.py"), "jobs.json", "found.json"], check=True)
    for results, trainers in zip(json.loads(Path("found.json").read_text()), expected, strict=True):
        ours = [number for ids, _ in results for number in trainers[tuple(ids)].values()]
        theirs = [own[at] if isinstance(own, list) else own for ids, own in results for at in trainers[tuple(ids)]]
        assert theirs == pytest.approx(ours, abs=1e-5)
        assert torch.tensor(ours).std() > 1e-3  # far above the tolerance


def test_the_padding_is_not_the_end_of_a_turn_even_if_the_rows_were_cut_before_it(runner):
    run = runner.train("algorithm=classifier", "data.max_tokens=16", "data.overlong=truncate", "train.steps=1")
    assert tiny.EOS not in {sample["prompt_ids"][-1] for sample in run.samples()}
    assert json.loads((run.path / "model/config.json").read_text())["pad_token_id"] == tiny.TOKENS.index("<unk>")


def test_a_scorers_adapter_is_refused_as_a_start_rather_than_losing_its_head(runner):
    run = runner.train("algorithm=reward_model", "model.lora.rank=2", "train.steps=1")
    assert "would lose its head" in runner.error("algorithm=reward_model", f"model.path={run.path}/adapter", name="on")
