import json

import pytest
import torch

from support import tiny
from support.offline import LABELLED, PAIRS, SOLUTIONS
from support.offline_oracle import Ranking, Scorer, check, labelling

WITH_MARGINS = [row | ({"margin": n / 5} if n % 3 else {}) for n, row in enumerate(PAIRS)]
SOFT_STEPS = [
    row | {"labels": [(n + at) % 5 / 4 for at, _ in enumerate(row["labels"])]} for n, row in enumerate(SOLUTIONS)
]


@pytest.mark.parametrize(
    ("settings", "rows", "objective"),
    [
        ("train.micro_batch_tokens=1", PAIRS, Ranking()),
        ("algorithm.margin=0.3 algorithm.centre_coef=0.1", WITH_MARGINS, Ranking(margin=0.3, centre_coef=0.1)),
        ("algorithm.loss=eurus train.micro_batch_tokens=80", PAIRS, Ranking(is_eurus=True)),
        ("data.chat_template=none", PAIRS, Ranking(is_bare=True)),
    ],
)
def test_a_reward_model_equals_the_oracle(runner, model_folder, settings, rows, objective):
    run = runner.learn("reward_model", *settings.split(), rows=rows)
    check(run, Scorer.start(model_folder), objective, rows, rows[:5])


def test_log_exp_reads_no_margin(runner, model_folder):
    run = runner.learn("reward_model", "algorithm.loss=log_exp", rows=WITH_MARGINS)
    check(run, Scorer.start(model_folder), Ranking(), PAIRS, PAIRS[:5])


@pytest.mark.parametrize(("settings", "measured"), [([], PAIRS[:5]), (["data.eval=null"], PAIRS)])
def test_the_mean_and_std_of_held_out_scores_are_stored_or_else_of_the_training_rows(runner, settings, measured):
    folder = runner.learn("reward_model", *settings).path / "model"
    network, stored = Scorer.saved(folder), json.loads((folder / "config.json").read_text())
    scores = torch.stack([network.of_reply(r["prompt"], r[side]) for r in measured for side in ("chosen", "rejected")])
    assert [stored["mean"], stored["std"]] == pytest.approx([scores.mean().item(), scores.std().item()], abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "rows", "tokens"),
    [
        ("classifier", LABELLED, 50),
        ("classifier", [row | {"label": n / 9} for n, row in enumerate(LABELLED)], 1),
        ("prm", SOLUTIONS, 1),
        ("prm", SOFT_STEPS, 10_000),
    ],
)
def test_labels_hard_and_soft_equal_the_oracle(runner, model_folder, algorithm, rows, tokens):
    run = runner.learn(algorithm, f"train.micro_batch_tokens={tokens}", rows=rows)
    check(run, Scorer.start(model_folder, algorithm == "prm"), labelling, rows, rows[:5])


@pytest.mark.parametrize("family", ["gpt2", "bloom, with attention of its own"])
def test_other_families(runner, family):
    folder = tiny.save(family, runner.path / "start")
    check(runner.learn("reward_model", f"model.path={folder}"), Scorer.start(folder), Ranking(), PAIRS, PAIRS[:5])
    run = runner.learn("prm", f"model.path={folder}", name="prm")
    check(run, Scorer.start(folder, True), labelling, SOLUTIONS, SOLUTIONS[:5])


@pytest.mark.parametrize(
    ("algorithm", "objective", "rows"), [("reward_model", Ranking(), PAIRS), ("prm", labelling, SOLUTIONS)]
)
def test_a_trained_scorer_goes_on_with_its_head(runner, algorithm, objective, rows):
    first = runner.learn(algorithm, name="first").path / "model"
    run = runner.learn(algorithm, f"model.path={first}")
    check(run, Scorer.saved(first, algorithm == "prm"), objective, rows, rows[:5])


def test_mistakes_are_named_before_a_model_loads(runner):
    assert "margin would go unused" in runner.error(
        "algorithm=reward_model", "algorithm.loss=eurus", "algorithm.margin=1"
    )
    folder = tiny.save("lfm2, a convolutional hybrid", runner.path / "start")
    assert "transformers has no token classifier" in runner.error("algorithm=prm", f"model.path={folder}")
    assert "Loaded" not in runner.err
