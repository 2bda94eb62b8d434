import pytest

from rlhf.rewards.format import FormatSettings
from support.settings import CLOCK, SUPPLIES, response


def fits(text, style="boxed", pattern=None, prompt="Question?"):
    reward = FormatSettings(kind="format", weight=1, style=style, pattern=pattern).build("format", SUPPLIES)
    (value,) = reward.score([response(text, content=prompt)], CLOCK).values
    return value


@pytest.mark.parametrize(
    ("style", "good", "bad"),
    [
        ("boxed", [r"So \boxed{\frac{1}{2}}."], ["2", r"\boxed{}", r"\boxed{2", r"<think>\boxed{2}</think>2"]),
        ("gsm8k", ["So.\n#### 1,200\n", "#### -0.5"], ["#### Step", "#### 2 apples", "2"]),
        (
            "think",
            ["<think>a\nb</think>c"],
            ["a</think>c", "<think>a</think>", "<think></think>c", "<think>a</think>b<think>c</think>d"],
        ),
    ],
)
def test_styles(style, good, bad):
    assert [fits(text, style) for text in good + bad] == [1] * len(good) + [0] * len(bad)


def test_the_prompt_may_open_the_think_tag():
    assert fits("a</think>c", "think", prompt="Question?<think>\n") == 1


def test_reasoning_that_the_prompt_opened_and_the_reply_never_closed_is_no_answer():
    for style, text in {"boxed": r"maybe \boxed{7}, but let me check", "gsm8k": "#### 7", "think": "7"}.items():
        assert fits(text, style, prompt="Question?<think>\n") == 0
        assert fits(f"a</think>{text}", style, prompt="Question?<think>\n") == 1


def test_another_familys_tags_are_a_think_block_too():
    assert [fits(text, "think") for text in ("[THINK]a[/THINK]b", "[THINK]a</think>b")] == [1, 0]


def test_a_pattern_replaces_the_style():
    assert [fits(text, pattern=r"^A.*\d{2}$") for text in ("A\n12", r"\boxed{12}")] == [1, 0]
