from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rlhf.errors import UserError
from rlhf.rewards.math import MathSettings
from support.settings import CLOCK, SUPPLIES, response


def math_reward(**changes):
    defaults = {"kind": "math", "weight": 1, "require_finished": False, "timeout_seconds": 20}
    return closing(MathSettings(**defaults | changes).build("math", SUPPLIES))


@pytest.fixture(scope="module")
def reward():
    with math_reward() as built:
        yield built


RIGHT = [
    ("She has 3 + 4 = 7.\n#### 7", "First 3 + 4 = <<3+4=7>>7 of them.\n#### 7"),
    ("#### 1,234", 1234),
    ("#### 18\n\nQuestion: what is 2 + 2?", 18),
    ("#### Step 1\nAdd 2 and 3 to get 5.", 5),
    ("#### 1. Add them\nThat makes 5.", 5),
    (r"So \boxed{\frac{1}{2}}, from 3 cases.", r"We find $\boxed{\dfrac12}$ after 2 steps."),
    (r"\boxed{1}, no wait: \boxed{2}", 2),
    (r"\boxed{\text{13}}", 13),
    (r"\boxed{10{,}000 \text{ dollars}}", "10000"),
    (r"\boxed{0.5}", "1/2"),
    (r"\boxed{x = 3}", 3),
    (r"\boxed{1+x}", "x + 1"),
    (r"\boxed{\sqrt{12}}", r"2\sqrt{3}"),
    (r"\boxed{\{1, 2\}}", r"\{2, 1\}"),
    (r"\boxed{\text{Evelyn}}", "evelyn"),
    ("The answer is 18 dollars for 3 days.", 18),
    ("**Final answer:** $1,200.50", 1200.5),
    ("The answer is 3 + 4 = 7.", 7),
    (r"The answer is $\frac{x}{2}$.", "x/2"),
    (r"The answer is \(2\sqrt{3}\).", r"\sqrt{12}"),
    ("The answer is Paris.", "Paris"),
    ("The answer is as follows.\nHe pays $5 and then $6.", 6),
    ("<answer>42</answer> in 2 tries", 42),
    ("57 + 28 = 85", 85),
    ("57+28=85.", 85),
    ("It fell to -3.", -3),
    ("That is **50%**!", 50),
    ("It weighs 10kg.", "10.0"),
    (r"<think>\boxed{1}</think>It is 2.", 2),
    ("It is 0.", 0),
    ("Answer:\n1. First add 9 and 7.\n2. She has 16 apples.", 16),
    ("**Final Answer:**\nAfter 3 days, she has 18 eggs.", 18),
    ("Answer: In 5 days, Tom earns $250.", 250),
    ("The answer is 18. That took 3 steps.", 18),
    ("The answer is 2 1/2", 2.5),
    ("The answer is 3 / 4", 0.75),
    ("The answer is negative 5", -5),
    ("Final answer:\n$$\nx^2+1\n$$", "1+x^2"),
    ("<answer>She has 18 eggs.</answer> Or 2.", 18),
    ("<answer>1, 2, 3</answer>", "3, 2, 1"),
    ("#### 3 + 4 = 7", 7),
    (r"\boxed{1.5 \text{ million}}", 1500000),
    (r"\boxed{10^{-6}}", 0.000001),
    (r"\boxed{52_{8}}", "52_8"),
]
WRONG = [
    (r"\boxed{1/2^{99}}", "1/2^{98}"),
    (r"\boxed{\pm 2021}", 2021),
    (r"It is \pm 2021", 2021),
    (r"\boxed{10^{-20}}", 0),
    (r"\boxed{0.3333}", "1/3"),
    (r"\boxed{100000000000000001}", 100000000000000000),
    (r"\boxed{3, 4}", 4),
    (r"\boxed{3 or 4}", 3),
    (r"\boxed{2 million}", 2),
    (r"\boxed{2xy}", 2),
    (r"\boxed{tea}", "eat"),
    (r"\boxed{1/0}", 1),
    (r"\boxed{}", 1),
    (r"First 12, so \boxed{12", 12),
    (r"It is 7, so \boxed{8}", 7),
    (r"The answer is 2\sqrt{3}.", 2),
    (r"It is 2\sqrt{3}.", 3),
    ("It fell to -3.", 3),
    ("It is 1,234.", 234),
    ("It is 3.14", 14),
    ("<think>maybe 5", 5),
    ("I don't know.", 0),
    ("", 0),
    ("Answer: In 5 days, Tom earns $250.", 5),
    ("The answer is 5 or 6", 5),
    ("It is 5 or 6", 6),
    ("The answer is 5 million", 5),
    ("The answer is negative 5", 5),
    ("The answer is 2 1/2", 2),
    ("<answer>1, 2, 3</answer>", 1),
    ("<answer>3 + 4</answer>", 3),
    ("17+8", 25),
    (r"\boxed{17 + 8}", 25),
    (r"\boxed{5 \text{ million}}", 5),
    (r"\boxed{3 \text{ hours } 20 \text{ minutes}}", 3),
    (r"\boxed{52_6}", "52_8"),
]


@pytest.mark.parametrize(("text", "label", "expected"), [(*c, 1) for c in RIGHT] + [(*c, 0) for c in WRONG])
def test_verdicts(reward, text, label, expected):
    scores = reward.score([response(text, label)], CLOCK)
    assert scores.values == [expected], scores.columns
    assert scores.counts["reward/math/undecided"] == 0


def test_it_works_off_the_main_thread(reward):
    responses = [response(r"\boxed{2}", 2), response(r"\boxed{\sqrt{4}}", 2)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(reward.score, responses, CLOCK).result().values == [1, 1]


def test_a_power_tower_earns_nothing_and_leaves_no_process_behind():
    with math_reward(timeout_seconds=2) as reward:
        reward.score([response(r"\boxed{\sqrt{4}}", 2)], CLOCK)
        worker = reward._verifier._worker
        scores = reward.score([response(r"\boxed{5^{5^{5^{5^5}}}}", 2), response(r"\boxed{\sqrt{4}}", 2)], CLOCK)
        replacement = reward._verifier._worker
    assert (scores.values, scores.counts["reward/math/undecided"]) == ([0, 1], 1)
    assert None not in (worker.poll(), replacement.poll())


def test_a_verifier_that_cannot_start_is_an_error_rather_than_a_zero(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with math_reward() as reward, pytest.raises(UserError, match="broken install"):
        reward.score([response(r"\boxed{\sqrt{4}}", 2)], CLOCK)


def test_a_cut_off_response_can_be_made_to_earn_nothing():
    with math_reward(require_finished=True) as reward:
        scores = reward.score([response("2", 2), response("2", 2, finished=False)], CLOCK)
    assert (scores.values, scores.metrics["accuracy"], scores.columns["answer"]) == ([1, 0], 1, ["2", "2"])


@pytest.mark.parametrize("label", [None, " ", float("nan"), ["2"], True, "Add them up. " * 40])
def test_a_row_without_a_usable_label_is_refused(reward, label):
    with pytest.raises(UserError, match=r"(?s)line 1.*data\.columns\.label"):
        reward.check([response("", label).prompt])


def test_labels_that_are_sentences_are_warned_of(reward, caplog):
    labels = ["Add them up to get 7", r"\frac{\pi}{2} \cdot \sqrt{3} \text{ cm}", "Add them up.\n#### 7"]
    reward.check([response("", label).prompt for label in labels])
    assert "1 labels are sentences" in caplog.text
