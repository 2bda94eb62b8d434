import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.reasoning import TAGS
from support.settings import response

CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
ASKED = CHATML.format("Q")


def parts(reply, prompt=ASKED):
    given = response(reply, content=prompt)
    return given.reasoning, given.answer


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        ("7", "", "7"),
        ("<think>\nadd\n</think>\n\n7", "add", "7"),
        ("add</think>7", "add", "7"),
        ("<think>maybe 7", "maybe 7", ""),
        ("<think>add</think>7<think>or", "add\nor", ""),
        ("<think>a</think>1<think>b</think>2", "a\nb", "1\n2"),
        ("<think>a</think>b</think>7", "a\nb", "7"),
        ("<think>a<think>b</think>7", "a\nb", "7"),
        ("<think>end with `</think>` and 7", "end with `</think>` and 7", ""),
        ('Write "<think>" first.', "", 'Write "<think>" first.'),
        ('<think>say "a"</think>"a"', 'say "a"', '"a"'),
        ("[THINK]a</think>b[/THINK]7", "a</think>b", "7"),
        ("<|channel>thought\nadd<channel|>7", "add", "7"),
    ],
)
def test_a_reply_is_split(reply, reasoning, answer):
    assert parts(reply) == (reasoning, answer)


@pytest.mark.parametrize(
    "prompt",
    [
        ASKED + "<think>\n",
        ASKED + "<think>\nOkay, so",
        CHATML.format("Use <think> and </think>.") + "<think>",
        "<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c><think>\nFirst,",
        "<|start_header_id|>assistant<|end_header_id|>\n\n<think>First,",
        "User: Q\nAssistant: <think> First,",
        "[INST]Q[/INST][THINK]First,",
        "Q <think>",
    ],
)
def test_these_prompts_leave_the_model_reasoning(prompt):
    assert parts("maybe 7", prompt) == ("maybe 7", "")


@pytest.mark.parametrize(
    "prompt",
    [
        ASKED + "<think>\n\n</think>\n\n",
        ASKED + "<think>a</think>The answer is",
        CHATML.format("Begin with <think>"),
        CHATML.format("<think> is which tag?"),
        CHATML.format("Assistant: <think> is how you begin."),
        ASKED + "<think>cut off<|im_end|>\n" + ASKED,
        "Reason after <think>, please.\nQ:",
        "<think> is which tag?",
    ],
)
def test_these_prompts_do_not(prompt):
    assert parts("7", prompt) == ("", "7")


WORDS = st.text("ab7<>/ \n", max_size=6).map(lambda text: f"x{text}y")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(list(TAGS)), st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3), st.booleans())
def test_the_parts_come_back_whoever_writes_the_first_tag(tag, blocks, is_cut_off):
    reply = "".join(f"{tag}{thought}{TAGS[tag]}{words}" for thought, words in blocks) + f"{tag}so" * is_cut_off
    thoughts, words = zip(*blocks, strict=True)
    expected = "\n".join(thoughts) + "\nso" * is_cut_off, "" if is_cut_off else "\n".join(words)
    assert parts(reply) == parts(reply.removeprefix(tag), ASKED + tag) == expected
