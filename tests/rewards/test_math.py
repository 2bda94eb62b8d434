from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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


CUBES = r"The cubes are $\boxed{8}$ and $\boxed{27}$."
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
    (r"\boxed{8, 27}", CUBES),
    (r"The smaller is \boxed{8} and the larger is \boxed{27}.", CUBES),
    ("\\[\\boxed{8}\\]\nand\n\\[\\boxed{27}\\]", CUBES),
    ("The cubes are 8 and 27.", CUBES),
    ("The answers are $27$ and $8$.", CUBES),
    (r"$x = \boxed{1}$ and $y = \boxed{2}$", "y=2, x=1"),
    (r"\boxed{2\frac12}, or \boxed{2.5} inches", "5/2"),
    (r"\boxed{7} \boxed{7}", 7),
    (r"She sells \boxed{3} a day, and so \boxed{21} a week.", 21),
    (r"Fill in \boxed{\phantom{0}}. It is \boxed{4}.", 4),
    (r"\boxed{\boxed{4}}", 4),
    ("The answer is 0.5 or 50%.", 0.5),
    ("In 2020, 15 people came.", 15),
    ("As $x$ can't be $0$, $x=5$.", 5),
    (r"So $5!=120$.", 120),
    (r"\boxed{\textbf{(C) } 12}", "C"),
    ("Answer: C) 12 apples", "C"),
    (r"The answer is (C) $\frac{1}{2}$.", "C"),
    ("The answer is C because A) is too small.", "C"),
    ("The correct option is **C**.", "C"),
    ("Let me see.\n\nC) 12 red apples", "C"),
    ("Answer: (D) Both (A) and (B)", "D"),
    ("Answer: B) Vitamin A", "B"),
    (r"\boxed{12}", "(C) 12"),
    (r"\boxed{\textbf{(C) } 12}", 12),
    (r"\boxed{2, 1}", "(2, 1)"),
    (r"\boxed{(1, 2)}", "x = 1, y = 2"),
    (r"\boxed{(x, y) = (1, 2)}", "(1, 2)"),
    (r"\boxed{2x + 3}", "y = 2x + 3"),
    (r"\boxed{m + n = 7}", 7),
    (r"\boxed{5m}", 5),
    (r"\boxed{2 m}", "2m"),
    ("#### 156kgs", 156),
    (r"\boxed{5 \text{ m/s}^2}", 5),
    (r"\boxed{10 000}", 10000),
    (r"\boxed{50 \text{ percent}}", 0.5),
    (r"\boxed{\log_2 8}", 3),
    (r"\boxed{\log_2 128}", 7),
    (r"\boxed{2 \text{ Million}}", 2000000),
    ("The answer is **yes**, because $3 > 2$.", "Yes"),
    ("答案是 5。", 5),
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
    (r"\boxed{2 \text{ millions}}", 2),
    ("The answer is 2 Million.", 2),
    (r"\boxed{3 \text{ fourths}}", 3),
    (r"\boxed{2\mathbf{a} + 3\mathbf{b}}", r"2\mathbf{a} + 3\mathbf{c}"),
    (r"\boxed{(a) - b}", "a"),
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
    (r"\boxed{27}", CUBES),
    (r"\boxed{8}", CUBES),
    (r"\boxed{8}, \boxed{27}, \boxed{64}", CUBES),
    (r"\boxed{8}", r"8 \text{ cm}, 27 \text{ cm}"),
    (r"$x = \boxed{2}$ and $y = \boxed{1}$", "x=1, y=2"),
    (r"\boxed{2, 1}", "x=1, y=2"),
    (r"\boxed{(2, 1)}", "x=1, y=2"),
    (r"It is \boxed{5}, or maybe it is \boxed{6}.", 6),
    (r"\boxed{5 \text{ or 6}}", 5),
    (r"\boxed{5 \text{ or more}}", 5),
    ("The answer is 5 apples or 6 apples.", 5),
    ("The answer is 5 (or maybe 6).", 5),
    ("The answer is x = 5 or x = 6.", 6),
    (r"\boxed{1 2}", 3),
    (r"\boxed{2**3}", 23),
    (r"\boxed{\frac{1}{2} @ 3}", 0.5),
    ("A, C", "C"),
    ("Answer: A, C", "C"),
    (r"\boxed{A} \boxed{B} \boxed{C}", "C"),
    ("Answer: C) 12 or D) 15", "C"),
    ("Answer: (C) 12, or maybe D", "C"),
    ("Answer: A or C", "A, C"),
    ("The answer is A triangle.", "A"),
    (r"\boxed{C + 1}", "C"),
    (r"\boxed{\text{(B) } 12}", "(C) 12"),
    (r"\boxed{x^2 < 4}", "(-2, 2)"),
    (r"\boxed{y > 3}", "x > 3"),
    (r"\boxed{y = 5}", "x = 5"),
    ("It holds for x > 3.", 3),
    (r"\boxed{1, 2}", "1 < x < 2"),
    (r"\boxed{\{1, 2\}}", "(1, 2)"),
    (r"\boxed{y = 1, x = 2}", "(1, 2)"),
    (r"\boxed{x^2 = -1}", "x^2 = -4"),
    (r"\boxed{(a)^2}", "a"),
    (r"\boxed{2 sin x}", 2),
    (r"\boxed{\text{Ann or Bob}}", "Ann and Bob"),
    (r"The answer is 3 \le t.", 3),
    (r"The answer is (3, \infty).", 3),
    (r"The answer is 8 \text{ or } 27.", 8),
    (r"\boxed{1}", "x + y = 1"),
    (r"\boxed{\text{Type 2 error}}", "Type 2 diabetes"),
]


@pytest.mark.parametrize(("text", "label", "expected"), [(*c, 1) for c in RIGHT] + [(*c, 0) for c in WRONG])
def test_verdicts(reward, text, label, expected):
    scores = reward.score([response(text, label)], CLOCK)
    assert scores.values == [expected], scores.columns
    assert scores.counts["reward/math/undecided"] == 0


# Each row holds spellings of one answer, and no two rows are the same answer.
SPELLINGS = [
    ["3", "3.0", r"\frac62", r"\text{3}", r"3 \text{ cm}", r"3^\circ", "3°", "x = 3", "\N{FULLWIDTH DIGIT THREE}"],
    ["3t", r"3 \cdot t", "3·t"],
    ["3mn", "3nm"],
    ["1/2", "0.5", r"\frac12", r"\dfrac{1}{2}", r"\tfrac 1 2", r"\frac1{2}", r"\frac{1}2", "½"],
    ["-1/2", r"-\frac12", r"\frac{-1}{2}", "\N{MINUS SIGN}0.5"],
    ["1/3", r"\frac13", r"\dfrac26"],
    ["0.3333333"],
    ["5/2", r"2\frac12", "2 1/2", "2½"],
    [r"6\sqrt{3}", r"6\sqrt3", "6√3", "√108", "√(108)", "6*sqrt(3)", r"6\sqrt{3} \text{ cm}^2"],
    [r"\frac{\pi}{2}", r"\frac\pi2", "π/2", "pi/2"],
    ["1+2i", "2 i + 1", r"1 + 2\mathrm{i}"],
    ["x^2+1", "1 + x²", r"\mathbf{x^2+1}"],
    ["8, 27", "27, 8", "8 and 27", r"8 \text{ or } 27", r"\{8, 27\}", "x = 8, x = 27", r"8\text{ cm}, 27\text{ cm}"],
    ["8"],
    ["27"],
    ["8, 27, 64", "64; 27; 8"],
    [r"1 \pm \sqrt{2}", "1 ± √2", r"1 + \sqrt2, 1 - \sqrt2", r"x = 1 \pm \sqrt{2}"],
    [r"1 + \sqrt{2}"],
    ["(5, 4)", r"\left( 5, 4 \right)", "(5,4)"],
    ["(4, 5)", r"\bigl(4,\ 5\bigr)"],
    [r"\emptyset", r"\varnothing", "∅", r"\{\}"],
    ["y = 2x + 3", "2x - y + 3 = 0", "2y = 4x + 6", "3 + 2x = y"],
    ["y = 2x - 3"],
    ["x^2 + y^2 = 1", "x² + y² - 1 = 0"],
    [r"[3,+\infty)", "[3, ∞)", r"t \geq 3", "t ≥ 3", "t >= 3", r"3 \le t", r"t \in [3, \infty)", r"\{t \mid t \ge 3\}"],
    [r"(3, \infty)", "t > 3"],
    ["(1, 2]", r"1 < t \le 2", r"2 \ge t > 1", r"t > 1 \text{ and } t \le 2", "t ∈ (1, 2]"],
    [r"(-\infty, 1) \cup (2, \infty)", r"t < 1 \text{ or } t > 2", "t > 2 or t < 1"],
    ["C", "(C)", "c", r"\text{(C)}", r"\textbf{(C) } 12", "C) 12 apples", "Option C"],
    ["A", r"\mathrm{A}", "(a)", "A) 12 apples"],
    ["A, C", "C, A", "AC", "(A) and (C)", r"\text{A}, \text{C}"],
    ["Ann and Bob", r"\text{Bob, Ann}"],
    ["Ann", r"\text{ann}"],
    ["4:30 p.m.", r"4:30 \text{ PM}", r"\text{4:30 p.m.}"],
    [r"4:30 \text{ a.m.}"],
]
LABELS = ["@", "$@$", r"\(@\)", " @\n", r"After 2 steps we get $\boxed{@}$.", "Take 2 steps.\n#### @"]
RESPONSES = [
    r"\boxed{@}",
    r"After 2 steps, $\boxed{ @ }$. That took 9 minutes.",
    "\\[\n\\boxed{@.}\n\\]",
    r"\boxed{99}, no wait: \fbox{$@$}",
    "<answer>@</answer>",
    "Take 2 steps.\n#### @",
    "The answer is $@$.",
    r"**Final answer:** \(@\)",
]


def verdict(reward, text, label):
    scores = reward.score([response(text, label)], CLOCK)
    assert scores.counts["reward/math/undecided"] == 0
    return scores.values[0]


def written(templates, spellings):
    return st.builds(str.replace, st.sampled_from(templates), st.just("@"), st.sampled_from(spellings))


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda spellings: spellings[0])
def test_spellings_of_one_answer_are_equal_on_either_side(reward, spellings):
    for other in spellings:
        for answer, label in ((other, spellings[0]), (spellings[0], other)):
            assert verdict(reward, rf"\boxed{{{answer}}}", label) == 1, (answer, label)


@settings(max_examples=120)
@given(st.data(), st.sampled_from(range(len(SPELLINGS))), st.integers(-2, 2))
def test_a_verdict_does_not_depend_on_how_either_side_is_written(reward, data, row, offset):
    """Neighbouring rows are near misses."""
    label = data.draw(written(LABELS, SPELLINGS[row]))
    for spellings in (SPELLINGS[row], SPELLINGS[(row + offset) % len(SPELLINGS)]):
        assert verdict(reward, data.draw(written(RESPONSES, spellings)), label) == (spellings is SPELLINGS[row])


@st.composite
def listed(draw, items):
    """Draws a text that gives all the items as its answer."""
    whole, each = draw(
        st.sampled_from(
            [(r"\boxed{@}", "@"), ("@", r"\boxed{@}"), ("We get @.", r"$\boxed{@}$"), ("The answer is @.", "@")]
        )
    )
    separator = draw(st.sampled_from([", ", " and ", "; "] + [" or "] * (items[0] not in "ABCD")))
    return whole.replace("@", separator.join(each.replace("@", item) for item in draw(st.permutations(items))))


@settings(max_examples=100)
@given(st.data(), st.sampled_from([["8", "27", "-1", "1/2"], list("ABCD")]))
def test_only_all_of_the_answers_and_no_others_earn_credit(reward, data, pool):
    wanted, other = (data.draw(st.lists(st.sampled_from(pool), min_size=1, unique=True)) for _ in range(2))
    label = data.draw(listed(wanted))
    for items in (wanted, other):
        assert verdict(reward, data.draw(listed(items)), label) == (set(items) == set(wanted))


@given(
    st.lists(st.sampled_from([*"{}()$\\=,.^√ \nC3", r"\boxed{", r"\frac", r"\text{", " or ", "Answer:"])).map("".join),
    st.sampled_from(["7", "B", "x > 7"]),
)
def test_nonsense_earns_nothing_and_breaks_nothing(reward, text, label):
    assert verdict(reward, text, label) == 0


def test_reasoning_that_the_prompt_opened_and_the_reply_never_closed_earns_nothing(reward):
    replies = [r"maybe \boxed{7}, but let me check", r"maybe \boxed{6}</think>\boxed{7}"]
    responses = [response(reply, 7, content="Question?<think>\n") for reply in replies]
    assert reward.score(responses, CLOCK).values == [0, 1]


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
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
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


def test_labels_whose_earlier_boxes_are_ignored_are_warned_of(reward, caplog):
    labels = [CUBES, r"It is \boxed{8}. Again, \boxed{8}.", r"One is \boxed{8}. The other is \boxed{27}."]
    reward.check([response("", label).prompt for label in labels])
    assert "1 labels box different answers" in caplog.text
