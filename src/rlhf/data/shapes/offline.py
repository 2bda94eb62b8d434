"""The base of the shapes for offline training, which turns a prompt and its reply into tokens and a loss mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlhf.data import long_texts
from rlhf.data.chat import PromptFormat
from rlhf.data.conversations import REASONING_KEYS, as_chat, is_trained, warn_of_chat_as_text
from rlhf.data.loss_masks import MaskedTokens, TurnEnding, TurnSpanCache, render_turns, tokenize_with_mask, turn_ending
from rlhf.data.row_report import RowNotes, UnusableRow
from rlhf.data.shapes.base import Shape
from rlhf.data.shapes.completion_reader import PromptCompletion
from rlhf.data.shapes.prompt_reader import TokenIds
from rlhf.data.tool_fallback import ToolFallback
from rlhf.errors import UserError
from rlhf.types import Branch, Chat, Example

_LIMIT = "The limit is data.max_tokens, or the model's context, and data.overlong says what happens past it."
NOTHING_TO_LEARN = "have no token to learn from"
_FEW_TURNS = 8
_MIN_REPEATED = 30  # characters, which a prompt and its reply seldom share by chance


class OverlongRowError(Exception):
    """Raised for a row over the limit under data.overlong=error. Unlike a bad row, it always stops the run."""


@dataclass(frozen=True)
class OfflineShape(Shape[Example]):
    """The base of the shapes whose rows bring their own replies: SFT examples, preference pairs and labelled replies.

    `is_for_scorer` is set for a reward model or a classifier. Such a model is read at a text's last token, so only the
    last turn counts, and no EOS is added where no template writes one.
    """

    is_for_scorer: bool = False

    @cached_property
    def ending(self) -> TurnEnding:
        return turn_ending(self.form)

    @cached_property
    def _tool_fallback(self) -> ToolFallback:
        return ToolFallback(self.form)

    @cached_property
    def _turn_spans(self) -> TurnSpanCache:
        return TurnSpanCache(self.form, self.ending)

    def is_chat(self, exchange: PromptCompletion) -> bool:
        """Tells whether a row's tokens are in the chat template. Pretokenised rows are taken to be."""
        is_bare = exchange.prompt is None and isinstance(exchange.reply, str)
        return self.form.template is not None and (not is_bare or self.form.is_formatted(str(exchange.reply)))

    def samples(self, exchange: PromptCompletion, notes: RowNotes, last_turn_only: bool = False) -> list[MaskedTokens]:
        """Tokenises a prompt and its reply, with a mask of the reply's tokens.

        The first sample holds the last trained turn. There are more only if the chat template rewrites earlier turns.
        """
        prompt, reply, arguments = exchange
        self._warn_of_unused_templates(exchange, notes)
        _warn_of_misjoined_reply(exchange, notes)
        for content in (prompt, reply):
            warn_of_chat_as_text(content, self.form.template is not None, notes)
        if isinstance(reply, MaskedTokens):
            found = [reply]
        elif isinstance(prompt, TokenIds) or isinstance(reply, TokenIds):
            if not isinstance(reply, TokenIds) or not isinstance(prompt, TokenIds | None):
                raise UserError("it mixes token ids with text. Give both the prompt and its reply in one form.")
            found = [MaskedTokens([*(prompt or []), *reply], [False] * len(prompt or []) + [True] * len(reply))]
        elif isinstance(reply, str) and prompt is None:
            found = [self._bare("", reply)]
        elif isinstance(prompt, str) and self._stays_bare(prompt):
            found = [self._bare(prompt, _reply_text(reply))]
            if any(map(as_chat(reply, "assistant")[0].get, REASONING_KEYS)):
                notes.warn("have reasoning that isn't trained on, since no chat template writes their reply")
        elif self.form.template is None:
            raise UserError("it is a chat, but no chat template is in use. Set data.chat_template.")
        else:
            before = [] if prompt is None else as_chat(prompt, "user")
            found = self._turns(before, as_chat(reply, "assistant"), arguments, last_turn_only, notes)
        for sample in found:
            self.check_in_vocabulary(sample.ids)
        return found

    def last_sample(self, exchange: PromptCompletion, notes: RowNotes, last_turn_only: bool = False) -> MaskedTokens:
        """Returns only the sample with the last trained turn, and warns if there were others."""
        last, *earlier = self.samples(exchange, notes, last_turn_only)
        if earlier:
            notes.warn("have turns that the chat template rewrites later, which are left out of the loss")
        return last

    def _warn_of_unused_templates(self, exchange: PromptCompletion, notes: RowNotes) -> None:
        """Warns if `data.input_template` or `data.system_prompt` is set, but can't apply to this row."""
        asked = exchange.reply if exchange.prompt is None else exchange.prompt
        is_whole = isinstance(asked, TokenIds | MaskedTokens) or (exchange.prompt is None and isinstance(asked, str))
        if self.settings.input_template and is_whole:
            notes.warn("are tokens or whole texts, and don't get data.input_template")
        if self.settings.system_prompt and isinstance(asked, str | TokenIds | MaskedTokens):
            notes.warn("are tokens, whole texts or in the chat template already, and don't get data.system_prompt")

    def _stays_bare(self, prompt: str) -> bool:
        """Tells whether a text prompt is tokenised as it stands, without the chat template."""
        return self.form.template is None or self.form.is_formatted(prompt)

    def _bare(self, prompt: str, reply: str) -> MaskedTokens:
        """Tokenises a prompt and reply as they stand, and adds the end-of-turn or EOS token if the reply lacks it."""
        is_in_template = self.form.is_formatted(prompt or reply)
        form = self.form if is_in_template else self.form.bare
        closer, tail, _ = self.ending if is_in_template else turn_ending(form)
        if (self.is_for_scorer and not is_in_template) or (closer.strip() and reply.rstrip().endswith(closer.strip())):
            closer = tail = ""
        span = len(prompt), len(prompt) + len(reply) + len(closer)
        whole = tokenize_with_mask(form, prompt + reply + closer + tail, [span], self.limit)
        if prompt and whole.mask[:1] == [True] and not self.is_for_scorer:  # one token spans all of the prompt and more
            (head,), rest = form.encode([prompt]), form.encode_part(form.shorten(reply + closer, self.limit))
            return MaskedTokens(head + rest, [False] * len(head) + [True] * len(rest), whole.is_whole)
        return whole

    def _turns(
        self, before: Chat, reply: Chat, arguments: dict[str, Any], last_turn_only: bool, notes: RowNotes
    ) -> list[MaskedTokens]:
        """Tokenises a chat in the template, and marks the assistant's turns in `reply` but not those in `before`."""
        form, chat = self._tool_fallback(before + reply, arguments, notes)
        spoken = [turn for turn, message in enumerate(chat) if message["role"] == "assistant"]
        spoken = spoken[sum(message["role"] == "assistant" for message in before) :]
        if not spoken:
            raise UserError("it has no assistant's turn. Mend the row, or name the reply with data.columns.completion.")
        wanted = [turn for turn in spoken if turn and is_trained(chat[turn])]
        if not (trained := spoken[-1:] if self.is_for_scorer and spoken[-1] else wanted[-1 if last_turn_only else 0 :]):
            raise UnusableRow(NOTHING_TO_LEARN)
        if self.ending.token_id is None and not self.is_for_scorer:
            notes.warn("teach no way to stop, since the chat template ends a turn with no special token")
        is_whole = (reachable := self._turns_within_reach(form, chat, trained)) == trained
        quick = None if arguments else self._turn_spans.render(chat, reachable)
        texts = [quick] if quick else render_turns(form, self.ending, chat, reachable, notes)
        samples = [tokenize_with_mask(form, text, spans, self.limit) for text, spans in texts]
        return samples if is_whole else [sample._replace(is_whole=False) for sample in samples]

    def _turns_within_reach(self, form: PromptFormat, chat: Chat, trained: list[int]) -> list[int]:
        """Leaves out a huge chat's turns far past the limit, since finding each takes a pass of the template."""
        if self.limit is None or len(trained) <= _FEW_TURNS:
            return trained

        def before(turn: int) -> MaskedTokens:
            return tokenize_with_mask(form, form.apply(chat[:turn], "", is_prompt=False), [], self.limit)

        if (
            len(form.apply(chat[: trained[-1]], "", is_prompt=False)) <= long_texts.WINDOW
            or before(trained[-1]).is_whole
        ):
            return trained
        ends = (1 << power for power in range(len(trained).bit_length() - 1))
        return next((trained[: end + 1] for end in ends if len(before(trained[end]).ids) > self.limit), trained)

    def fit_to_limit(self, samples: Sequence[MaskedTokens], notes: RowNotes) -> list[MaskedTokens]:
        """Applies `data.overlong` to one row's samples: if any is too long, drops the row, cuts them or raises.

        The row is also dropped if a sample has nothing to learn from, before or after the cut.
        """
        if any(each.is_whole and each.start is None and not (self.is_for_scorer and each.ids) for each in samples):
            raise UnusableRow(NOTHING_TO_LEARN)
        if self.limit is None or all(len(sample.ids) <= self.limit for sample in samples):
            return list(samples)
        reason = f"are longer than {self.limit} tokens"
        if self.settings.overlong == "error":
            count = max(len(sample.ids) for sample in samples)
            length = f"{count} tokens, over {self.limit}"
            if not all(sample.is_whole for sample in samples):
                length = f"over {self.limit} tokens"
            raise OverlongRowError(f"it has {length}. {_LIMIT}")
        if self.settings.overlong == "drop":
            raise UnusableRow(reason, _LIMIT)
        cut = [sample.cut(self.limit) for sample in samples]
        if any(sample.start is None for sample in cut):
            raise UnusableRow(f"have nothing to learn from in their first {self.limit} tokens", _LIMIT)
        notes.warn(f"{reason} and were cut there", _LIMIT)
        return cut


def scored_at_last_token(ids: list[int], labels: Sequence[float] = ()) -> Branch:
    """Returns a branch that makes a reward model or classifier give its output at the last of `ids`.

    A model's outputs lie where a next token would be predicted, so a placeholder token follows the text. It is never
    fed to the model.
    """
    return Branch([*ids, 0], mask=[False] * len(ids) + [True], labels=labels)


def _warn_of_misjoined_reply(exchange: PromptCompletion, notes: RowNotes) -> None:
    """Warns if the prompt and the reply overlap or don't fit together, which suggests the wrong columns."""
    prompt, reply, _ = exchange
    if not prompt or not reply or isinstance(prompt, TokenIds) or isinstance(reply, TokenIds | MaskedTokens):
        return
    last, first = as_chat(prompt, "user")[-1], as_chat(reply, "assistant")[0]
    asked, said = last["content"].strip(), first["content"].strip()
    fix = "If the columns are the wrong ones, name others in data.columns."
    if last["role"] == first["role"] == "assistant":
        notes.warn("have a prompt that ends in an assistant's turn, so the reply is a second one", fix)
    elif len(said) >= _MIN_REPEATED and asked.endswith(said):
        notes.warn("have a prompt that ends with its own reply", fix)
    elif len(asked) >= _MIN_REPEATED and said.startswith(asked):
        notes.warn("have a reply that starts with its whole prompt, which is then there twice", fix)


def _reply_text(reply: str | Chat) -> str:
    """Returns the text of a reply that is to follow a prompt without the chat template."""
    match reply:
        case str(text) | [{"role": "assistant", "content": str(text)}] if "tool_calls" not in as_chat(reply, "")[0]:
            return text
    raise UserError("its reply is a chat, but its prompt stays out of the chat template. Give both as chats.")
