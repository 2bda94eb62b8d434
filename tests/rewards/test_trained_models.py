import json
import math
import statistics

import pytest
import torch

from support import tiny
from support.offline import PAIRS, SOLUTIONS
from support.offline_oracle import Scorer
from support.online_oracle import Oracle
from support.replay import ADAM
from support.runs import read_jsonl, write_jsonl

REPLIES = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
STEPWISE = [{"prompt": row["prompt"], "completion": "\n".join(row["completions"])} for row in SOLUTIONS]
BARE = "data.chat_template=none"


def trained(runner, algorithm, *settings):
    folder = runner.learn(algorithm, *settings, name="scorer").path / "model"
    return folder, Scorer.saved(folder, algorithm == "prm").requires_grad_(False)


def outputs(runner, folder, rows, *settings, algorithm="score"):
    data = write_jsonl(runner.path / "rows.jsonl", rows)
    given = [f"algorithm={algorithm}", f"data.train={data}", "reward=model", f"reward.model.path={folder}", *settings]
    return read_jsonl(runner.train(*given, name=f"out{len([*runner.path.glob('out*')])}").path / "outputs.jsonl")


def rewards(*arguments):
    return [line["reward"] for line in outputs(*arguments)]


@pytest.mark.parametrize("settings", [[], [BARE, "model.lora.rank=2"]])
def test_a_reward_model_serves_the_scores_of_its_training(runner, settings):
    folder, network = trained(runner, "reward_model", *settings)
    expected = [network.of_reply(*row.values(), BARE in settings).item() for row in REPLIES]
    assert rewards(runner, folder, REPLIES) == pytest.approx(expected, abs=1e-5)
    assert statistics.fmean(expected[:5]) == pytest.approx(
        runner.folder("scorer").lines()[-1]["eval/chosen_score"], abs=1e-5
    )
    run = runner.train("reward=model", f"reward.model.path={folder}", "reward.model.standardize=true", "train.steps=1")
    stored = json.loads((folder / "config.json").read_text())
    for sample in run.samples():
        score = network.of_reply(sample["prompt"], sample["completion"], BARE in settings).item()
        assert sample["reward"] == pytest.approx((score - stored["mean"]) / stored["std"], abs=1e-4)


def test_a_prompt_that_is_in_the_template_does_not_get_it_twice(runner):
    folder, network = trained(runner, "reward_model")
    rows = [row | {"prompt": f"<|user|>{row['prompt']}</s><|assistant|>"} for row in REPLIES]
    expected = [network.of_reply(*row.values()).item() for row in REPLIES]
    assert rewards(runner, folder, rows) == pytest.approx(expected, abs=1e-5)


def test_a_classifier_serves_its_probability_and_nothing_that_it_lacks(runner):
    folder, network = trained(runner, "classifier")
    expected = [network.of_reply(*row.values()).sigmoid().item() for row in REPLIES]
    assert rewards(runner, folder, REPLIES, "reward.model.probability=true") == pytest.approx(expected, abs=1e-5)
    given = ["reward=model", f"reward.model.path={folder}"]
    assert "stores no mean and std" in runner.error(*given, "reward.model.standardize=true")
    assert "is no process reward model" in runner.error(*given, "reward.model.granularity=step")


def test_a_reward_model_starts_ppos_critic_and_rewards_it(runner, model_folder):
    folder, network = trained(runner, "reward_model")
    settings = ["algorithm=ppo", "algorithm.kl.coef=0", "algorithm.critic.lr=0.01", f"algorithm.critic.path={folder}"]
    run = runner.train(*ADAM, *settings, "reward=model", f"reward.model.path={folder}", "train.batch_size=2")
    head = torch.nn.Linear(32, 1)
    head.weight.data, head.bias.data = network.weight[None].clone(), torch.zeros(1)
    ppo = Oracle(critic="separate", advantage="reward", whiten=True, epochs=2, mini_batches=2, gae_lambda=0.95)
    ppo.check(run, model_folder, critic=(network.body.requires_grad_(), head))


@pytest.mark.parametrize("settings", [[], [BARE, "model.lora.rank=2"]])
def test_a_prm_serves_the_scores_of_its_training_and_combines_them(runner, settings):
    folder, network = trained(runner, "prm", *settings)
    by_step = [network.of_steps(row["prompt"], row["completions"], BARE in settings) for row in SOLUTIONS]
    for line, expected in zip(outputs(runner, folder, STEPWISE), by_step, strict=True):
        assert line["reward/model/steps"] == pytest.approx(expected.tolist(), abs=1e-5)
        assert line["reward"] == min(line["reward/model/steps"])
    for name, combine in {"mean": statistics.fmean, "last": lambda own: own[-1], "product": math.prod}.items():
        found = rewards(runner, folder, STEPWISE, f"reward.model.steps={name}", "reward.model.probability=true")
        assert found == pytest.approx([combine(own.sigmoid().tolist()) for own in by_step], abs=1e-5)


def test_a_prm_picks_the_best_of_n(runner):
    folder, network = trained(runner, "prm")
    prompts, size = [{"prompt": row["prompt"]} for row in SOLUTIONS[:3]], "algorithm.group_size=6"
    drawn = outputs(runner, folder, prompts, size, algorithm="generate")

    def weakest_step(line):
        return network.of_steps(line["prompt"], [s for s in line["completion"].split("\n") if s.strip()]).min()

    best = outputs(runner, folder, prompts, size, "algorithm.keep=best", algorithm="generate")
    assert best == [max(drawn[at : at + 6], key=weakest_step) for at in (0, 6, 12)]


def test_each_step_is_paid_at_its_last_token(runner, model_folder):
    """A random model hardly ever ends a line, so the separator is a letter that it likes."""
    texts = [sample["completion"] for sample in runner.train("train.steps=1", name="look").samples()]
    separator = max(filter(str.isupper, tiny.TOKENS), key=lambda token: sum(token in text[1:-1] for text in texts))
    folder, network = trained(runner, "prm", f"algorithm.step_separator={separator}")

    def scores(sample):
        steps = [step for step in sample["completion"].split(separator) if step.strip()] or [""]
        return network.of_steps(sample["prompt"], steps, separator=separator).tolist()

    def early(sample):
        ends, last, is_begun = [], 0, False
        for place, token in enumerate(tiny.TOKENS[n] for n in sample["completion_ids"]):
            if token == separator:
                ends, is_begun = ends + [last] * is_begun, False
            elif token not in tiny.SPECIALS:
                last, is_begun = place, is_begun or bool(token.strip())
        return dict(zip(ends, scores(sample)[:-1], strict=False))

    settings = ["algorithm=reinforce_pp", "algorithm.gamma=0.8", "reward.model.granularity=step", *ADAM]
    run = runner.train(*settings, "reward=model", f"reward.model.path={folder}")
    assert any(map(early, run.samples()))
    assert [s["reward"] for s in run.samples()] == pytest.approx([sum(scores(s)) for s in run.samples()], abs=1e-5)
    Oracle(advantage="reward", whiten=True, gamma=0.8, early=early).check(run, model_folder)


def test_a_prm_reads_a_window_before_each_step_of_a_long_text_or_names_a_mistake(runner):
    folder, network = trained(runner, "prm")
    (line,) = outputs(runner, folder, [{"prompt": "Why?", "completion": "first\nsecond"}], "reward.model.max_tokens=5")
    expected = [network(tiny.tokenizer().encode(text)[1:])[-1].item() for text in ("irst\n", "cond\n")]
    assert line["reward/model/steps"] == pytest.approx(expected, abs=1e-5)
    for setting, message in {
        "steps=product": "Set its probability=true",
        "granularity=sentence": "granularity=response or step",
        "text=transcript": "text=chat or joined",
    }.items():
        assert message in runner.error("reward=model", f"reward.model.path={folder}", f"reward.model.{setting}")
    assert "gives 2 numbers" in runner.error("algorithm=reward_model", f"model.path={folder}")
