import random

import pytest

from rlhf.generators.hf import HFGenerator
from rlhf.seeds import derive_seed
from rlhf.train.update import Trainer
from support import tiny
from support.offline_oracle import Imitation, Preference, Student, asked, assert_line, groups_of
from support.online_oracle import load
from support.replay import ADAM
from support.runs import read_jsonl

LOOP = [*ADAM, "algorithm.mini_batches=1", "train.steps=3", "model.gradient_checkpointing=false"]
# It keeps all that it is shown, since a run logs only what was chosen.
RECORDING = """
import json
def score(prompts, completions, answer, trainer_state):
    rewards = [{reward} for text, answer in zip(completions, answer)]
    with open("seen.jsonl", "a") as file:
        for line in zip(prompts, completions, rewards):
            print(json.dumps([trainer_state.global_step + 1, *line]), file=file)
    return rewards
"""
GAME = """
from rlhf.agent import Environment, Step
class Game(Environment):
    def reset(self, task):
        self.turns = 0
    def step(self, action):
        self.turns += 1
        return Step("More.", sum(map(str.isupper, action)), self.turns == 2)
"""
DIGITS = "sum(map(str.isdigit, text)) / 6"


def drawn(runner, step):
    """Each prompt, with its completions and their rewards."""
    groups = {}
    for at, prompt, completion, reward in read_jsonl(runner.path / "seen.jsonl"):
        if at == step:
            groups.setdefault(prompt, []).append((completion, reward))
    return groups


def reward_of(response):
    return response[1]


def kept(run, step):
    return read_jsonl(run.path / f"rounds/round-{step}.jsonl")


def assert_imitated(run, start):
    student = Student(load(start), Imitation())
    for line in run.steps():
        samples = [sample for (sample,) in groups_of(run, line["step"])]
        assert [s["completion"] for s in samples] == [row["completion"] for row in kept(run, line["step"])]
        if pieces := [(asked(sample["prompt"]), sample["completion_ids"]) for sample in samples]:
            assert_line(line, student.update([{"pieces": pieces}]))
    student.assert_ends_as(load(run.path / "model"))


@pytest.mark.parametrize("least", [None, 0.1])
def test_rejection_sampling_imitates_the_best_of_each_prompt(runner, model_folder, least):
    runner.set_reward(RECORDING.format(reward=DIGITS))
    run = runner.train("algorithm=rejection_sampling", *LOOP, f"algorithm.min_reward={least or 'null'}")
    for step in (1, 2, 3):
        best = [(prompt, *max(group, key=reward_of)) for prompt, group in drawn(runner, step).items()]
        found = [(row["prompt"], row["completion"], row["reward"]) for row in kept(run, step)]
        assert found == [each for each in best if each[2] >= (least or 0)]
    assert (sum(line["rows"] for line in run.steps()) == 10) == (least is None)
    assert_imitated(run, model_folder)
    again = runner.train("algorithm=sft", f"data.train={run.path}/rounds/*.jsonl", "train.batch_size=10", name="sft")
    assert again.steps()[0]["rows"] == sum(line["rows"] for line in run.steps())


def test_conditional_sft_asks_for_one_reward_and_learns_each_response_after_its_own(runner, model_folder, monkeypatch):
    requests, submit = [], HFGenerator.submit
    monkeypatch.setattr(HFGenerator, "submit", lambda own, given: requests.extend(given) or submit(own, given))
    runner.set_reward(RECORDING.format(reward=DIGITS))
    run = runner.train("algorithm=rejection_sampling", *LOOP, "algorithm.condition_on=5", "train.sample_groups=16")
    prompts = [prompt for step in (1, 2, 3) for prompt in drawn(runner, step)]
    assert [request.prompt_ids for request in requests] == [asked(f"{prompt} <rm_score>: 5.00") for prompt in prompts]
    for step in (1, 2, 3):
        stated = [(f"{p} <rm_score>: {r:.2f}", text) for p, group in drawn(runner, step).items() for text, r in group]
        assert [(row["prompt"], row["completion"]) for row in kept(run, step)] == stated
    assert_imitated(run, model_folder)


@pytest.mark.parametrize(("loss", "epochs", "parts"), [("dpo", 1, 1), ("rebel", 2, 2)])
def test_iterative_dpo_sets_best_against_worst_and_keeps_its_first_reference(runner, model_folder, loss, epochs, parts):
    runner.set_reward(RECORDING.format(reward=f"({DIGITS}) * (answer % 3 > 0)"))
    settings = [f"algorithm.loss={loss}", f"algorithm.update_epochs={epochs}", f"algorithm.mini_batches={parts}"]
    run = runner.train("algorithm=iterative_dpo", *LOOP, *settings, "train.batch_size=6")
    student = Student(load(model_folder), Preference(load(model_folder), loss))
    for line in run.steps():
        groups, rows = drawn(runner, step := line["step"]), kept(run, step)
        pairs = [(prompt, *max(group, key=reward_of), *min(group, key=reward_of)) for prompt, group in groups.items()]
        assert [tuple(row.values()) for row in rows] == [pair for pair in pairs if pair[2] != pair[4]]
        for row, (chosen, rejected) in zip(rows, groups_of(run, step), strict=True):
            assert (chosen["completion"], rejected["completion"]) == (row["chosen"], row["rejected"])
            row |= {"chosen": tuple(chosen["completion_ids"]), "rejected": tuple(rejected["completion_ids"])}
        updates = []
        for epoch in range(epochs):
            order = random.Random(derive_seed(0, "mini-batches", step - 1, epoch)).sample(rows, len(rows))
            batches = (order[len(rows) * n // parts : len(rows) * (n + 1) // parts] for n in range(parts))
            updates += [student.update(batch) for batch in batches if batch]
        assert_line(line, {name: sum(update[name] for update in updates) / len(updates) for name in updates[0]})
    student.assert_ends_as(load(run.path / "model"))
    assert 0 < run.steps()[0]["rows"] < 6
    again = runner.train("algorithm=dpo", settings[0], f"data.train={run.path}/rounds/*.jsonl", name="dpo")
    assert again.steps()[0]["rows"] == 4


@pytest.mark.parametrize(
    "settings",
    ["iterative_dpo algorithm.loss=kto_pair", "rejection_sampling algorithm.min_reward=0.1"],
)
def test_a_round_with_nothing_is_reported_and_changes_nothing(runner, settings):
    runner.set_reward(RECORDING.format(reward=f"({DIGITS}) * (trainer_state.global_step != 1)"))
    settings = [*f"algorithm={settings}".split(), *LOOP]
    before = runner.train(*settings, "train.steps=1").weights()
    run = runner.train(*settings, "train.steps=2")
    assert "Round 2 found nothing to train on" in runner.err
    assert (kept(run, 2), run.steps()[1]["rows"]) == ([], 0)
    assert all(weight.equal(before[name]) for name, weight in run.weights().items())
    assert runner.train(*settings).steps()[2]["grad_norm"] > 0
    offline = "algorithm=dpo" if "dpo" in settings[0] else "algorithm=sft"
    runner.train(offline, f"data.train={run.path}/rounds/*.jsonl", name="offline")


@pytest.mark.parametrize(("algorithm", "offline"), [("rejection_sampling", "sft"), ("iterative_dpo", "dpo")])
def test_a_round_of_episodes_keeps_every_turn(runner, algorithm, offline):
    (runner.path / "game.py").write_text(GAME)
    game = [
        "environment=custom",
        "environment.path=game.py:Game",
        "environment.max_turn_tokens=5",
        "reward=environment",
    ]
    ends_often = f"generator.eos_token_ids=[2,{','.join(map(str, range(5, 31)))}]"
    run = runner.train(
        f"algorithm={algorithm}", *LOOP, *game, ends_often, "generator.max_new_tokens=40", "train.steps=1"
    )
    again = runner.train(
        f"algorithm={offline}", f"data.train={run.path}/rounds/round-1.jsonl", "train.steps=1", name="again"
    )
    for sample in (max(each.samples(), key=lambda s: len(s["completion_ids"])) for each in (run, again)):
        assert 0 in sample["completion_mask"]
        assert "<|user|>More.</s>" in tiny.tokenizer().decode(sample["completion_ids"])


@pytest.mark.parametrize("algorithm", ["rejection_sampling", "iterative_dpo"])
def test_a_crash_in_a_rounds_training_leaves_the_rounds_of_an_unbroken_run(runner, monkeypatch, algorithm):
    settings, update = [f"algorithm={algorithm}", *LOOP, f"data.eval={runner.data}"], Trainer.update
    unbroken = runner.train(*settings, name="unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer,
            "update",
            lambda own, groups, step_info, epochs: (
                update(own, groups, step_info, epochs) if step_info.done < 1 else 1 / 0
            ),
        )
        with pytest.raises(ZeroDivisionError):
            runner.train(*settings)
    assert kept(runner.folder(), 2)
    assert [path.name for path in runner.train(*settings, "train.steps=1").path.glob("rounds/*")] == ["round-1.jsonl"]
    run = runner.train(*settings)
    run.assert_same_run(unbroken)
    assert [kept(run, step) for step in (1, 2, 3)] == [kept(unbroken, step) for step in (1, 2, 3)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("algorithm=iterative_dpo algorithm.group_size=1", "needs at least 2"),
        ("algorithm=rejection_sampling algorithm.min_reward=1 algorithm.condition_on=1", "min_reward would go unused"),
        ("algorithm=rejection_sampling reward=[]", "needs at least one"),
    ],
)
def test_mistakes_are_named(runner, settings, expected):
    assert expected in runner.error(*settings.split())


def test_a_limit_on_whole_rows_is_said_to_have_no_effect(runner):
    runner.train("algorithm=rejection_sampling", *LOOP, "train.steps=1", "data.max_tokens=8")
    assert runner.err.count("data.max_tokens limits nothing here") == 1
