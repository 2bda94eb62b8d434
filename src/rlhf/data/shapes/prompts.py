"""The shape for online RL and generation: prompts to sample from."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rlhf.data import values
from rlhf.data.chat import PromptFormat, as_text, detokenize
from rlhf.data.columns import Column, Columns
from rlhf.data.conversations import as_chat, is_chat, parse_transcript, warn_of_chat_as_text
from rlhf.data.row_report import RowNotes, UnusableRow
from rlhf.data.shapes.base import ConvertedRow, RowConverter, Shape
from rlhf.data.shapes.prompt_reader import Content, PromptReader, TokenIds, is_named_for_chats, read_chat
from rlhf.data.sources import Row
from rlhf.data.tool_fallback import ToolFallback
from rlhf.errors import UserError
from rlhf.images.markers import with_tags
from rlhf.types import Chat, Prompt

_LIMIT = "The limit is data.max_prompt_tokens, or the model's context less generator.max_new_tokens."


@dataclass(frozen=True)
class Prompts(Shape[Prompt]):
    """Prompts, each with its label and its row's columns for the rewards. Without a format they have no tokens.

    A prompt over the limit is dropped, because cutting it would break its chat template.
    """

    noun = "prompts"

    form: PromptFormat | None  # type: ignore[assignment]

    def converter(self, columns: Columns) -> RowConverter[Prompt]:
        column = columns.find("messages") if columns.is_named("messages") else columns.find("prompt")
        # Such a column holds a whole exchange, whose answer isn't part of the prompt.
        whole = column or columns.find("chosen")
        if whole is None or not (column or _is_conversation(whole.example)):
            raise columns.missing_error("prompt")
        is_answered = column is None or "messages" in columns.taken or is_named_for_chats(column)
        prompt_reader, label = PromptReader(columns, whole, self.form, self.settings), columns.find("label")
        tool_fallback = ToolFallback(self.form) if self.form and self.form.template else None

        def convert(row: Row, notes: RowNotes) -> ConvertedRow[Prompt]:
            content = (
                prompt_reader.apply_templates(_without_final_replies(row, whole), row)
                if is_answered
                else prompt_reader(row)
            )
            assert content is not None
            arguments: dict[str, Any] = {}
            with suppress(UserError):  # a column of that name may be meant for a reward or an environment
                arguments = prompt_reader.arguments(row)
            content, text, token_ids = self._tokenised(content, arguments, tool_fallback, notes)
            self._check_length(token_ids)
            self.check_in_vocabulary(token_ids)
            cells = {name: row.values.get(name) for name in columns.names}
            prompt = Prompt(row.origin, content, text, token_ids, label(row) if label else None, cells)
            return ConvertedRow([(prompt, len(token_ids))], text)

        return convert

    def _check_length(self, token_ids: list[int]) -> None:
        if self.limit is not None and len(token_ids) > self.limit:
            raise UnusableRow(f"are longer than {self.limit} tokens", _LIMIT)

    def _tokenised(
        self, content: Content, arguments: dict[str, Any], tool_fallback: ToolFallback | None, notes: RowNotes
    ) -> tuple[str | Chat, str, list[int]]:
        """Returns the prompt as rewards see it, the text that the model sees, and that text's token ids."""
        if (form := self.form) is None:
            if isinstance(content, TokenIds):
                raise UserError("the prompt is token ids, which need a tokenizer. Set algorithm.tokenize=true.")
            return content, as_text(content), []
        if isinstance(content, TokenIds):
            self.check_in_vocabulary(content)
            self._check_length(content)
            return (text := detokenize(form.tokenizer, content, keep_special_tokens=True)), text, list(content)
        shown = content
        warn_of_chat_as_text(content, form.template is not None, notes)
        if form.is_formatted(content):
            notes.info("are in the chat template already, and stay as they are")
            if form.shows_tools:
                notes.warn("are in the chat template already, and get no description of the tools", "Give chats.")
        elif tool_fallback is not None:
            own = {name: value for name, value in arguments.items() if name != "tools" or not form.shows_tools}
            form, shown = tool_fallback(as_chat(content, "user"), own, notes)
            if shown[-1]["role"] == "assistant":
                notes.warn("end in an assistant's turn, which the model will continue")
        (token_ids,) = form.encode([form.shorten(text := form.render(shown, ""), self.limit)])
        if not token_ids:
            raise UserError("the tokenizer makes no tokens of this prompt. Mend or remove the row.")
        return content, text, token_ids


def with_content(prompt: Prompt, content: str | Chat, form: PromptFormat) -> Prompt:
    """Returns a copy of the prompt with other content, rendered and tokenised again."""
    text = form.render(form.with_images(content, prompt.images) if prompt.images else content, prompt.origin)
    shown = with_tags(text, form.processor.image_token) if form.processor else text
    return replace(prompt, content=content, text=shown, token_ids=form.encode([text])[0])


def _is_conversation(example: Any) -> bool:
    """Tells whether a cell holds a whole conversation, as messages or as a transcript."""
    return is_chat(values.parse_nested(example)) or (isinstance(example, str) and parse_transcript(example) is not None)


def _without_final_replies(row: Row, column: Column) -> Chat:
    """Returns a row's chat without the assistant's turns at its end, which the policy is to write instead."""
    chat = read_chat(row, column)
    while chat and chat[-1]["role"] == "assistant":
        chat = chat[:-1]
    if not chat:
        raise UserError(f"{column} has no turn before the assistant's. Mend or remove the row.")
    return chat
