"""Splits a model's reply into its reasoning and its answer, for every reward, judge and environment.

The split is made on text alone, so that a reward server, which has no tokenizer, agrees with the run that calls it.
"""

import re
from typing import NamedTuple

# The tag that opens reasoning, and the one that closes it.
TAGS = {
    "<think>": "</think>",  # DeepSeek, Qwen, GLM and most others
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<mm:think>": "</mm:think>",  # MiniMax-M3
    "[THINK]": "[/THINK]",  # Mistral
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|channel>thought": "<channel|>",  # Gemma 4
}
# By these names, reward functions, judges' prompts and environments ask for the two parts.
PART_NAMES = ("completion_reasoning", "completion_answer")

_ANY_TAG = "|".join(map(re.escape, [*TAGS, *TAGS.values()]))
# A tag in backticks or quotation marks is being talked about, and matches without the group.
_TAG = re.compile(rf"""(?<![^\s(])([`"'])(?:{_ANY_TAG})\1|(?P<tag>{_ANY_TAG})""")
# Such as `<|im_start|>assistant`, `<|assistant|>`, `<start_of_turn>model`, `Assistant:` and `[/INST]`.
_ASSISTANT_HEADER = re.compile(
    r"[>|\uff5c](?:assistant|model)(?:[|\uff5c]>|<\|\w+\|>|\n)|\bassistant:|\[/INST\]", re.IGNORECASE
)


class Split(NamedTuple):
    """The two parts of a reply, without their tags. `open_tag` is that of reasoning which was never closed."""

    reasoning: str
    answer: str
    open_tag: str

    def by_name(self) -> dict[str, str]:
        """Returns the reasoning and the answer under the names by which users' code asks for them."""
        return dict(zip(PART_NAMES, (self.reasoning, self.answer), strict=True))


def split_reasoning(reply: str, open_tag: str = "") -> Split:
    """Splits a reply, which begins inside reasoning if its prompt left `open_tag` open.

    The answer is the text outside the reasoning, and is empty if the reply ends while it is still reasoning. What
    comes before a closing tag is reasoning even if nothing opened it, since the opening tag may be in a prompt that
    we can't see. Several blocks of either kind are joined by line breaks.
    """
    reasoning: list[str] = []
    answer: list[str] = []
    start = 0
    for found in _TAG.finditer(reply):
        tag = found["tag"]
        if tag is None or (open_tag and tag not in (open_tag, TAGS[open_tag])):
            continue
        (answer if tag in TAGS and not open_tag else reasoning).append(reply[start : found.start()])
        start, open_tag = found.end(), tag if tag in TAGS else ""
    (reasoning if open_tag else answer).append(reply[start:])
    return Split(_join_blocks(reasoning), "" if open_tag else _join_blocks(answer), open_tag)


def _join_blocks(blocks: list[str]) -> str:
    return "\n".join(filter(None, map(str.strip, blocks)))


def tag_left_open(prompt: str, open_tag: str = "") -> str:
    """Returns the tag of the reasoning that a prompt leaves the model in, or "" if it leaves it in none.

    A user may mention a tag, so one counts only if it ends the prompt or begins the assistant's unfinished turn.
    `open_tag` was open before this text, if the text continues an earlier one.
    """
    if last := next((tag for tag in TAGS if prompt.rstrip().endswith(tag)), None):
        return last
    *earlier, turn = _ASSISTANT_HEADER.split(prompt)
    if earlier:
        return split_reasoning(turn).open_tag if turn.lstrip().startswith(tuple(TAGS)) else ""
    return open_tag and split_reasoning(turn, open_tag).open_tag


def with_open_tag(prompt: str, open_tag: str) -> str:
    """Returns an episode's prompt as if it ended in the reasoning that a later turn begins in, or in none.

    A template may open the reasoning after a user's message and not after a tool's, or the other way round.
    """
    if (own := tag_left_open(prompt)) == open_tag:
        return prompt
    return (prompt.rpartition(own)[0] if own else prompt) + open_tag
