"""The `data` keys."""

from typing import Any

from pydantic import Field, PositiveInt

from rlhf.settings import Settings


class Columns(Settings):
    prompt: str | None
    label: str | None
    completion: str | None = None


class DataSettings(Settings):
    train: str = Field(min_length=1)
    subset: str | None
    split: str | None
    eval: str | dict[str, str] | None
    eval_subset: str | None
    eval_split: str | None
    eval_rows: PositiveInt | None
    columns: Columns
    chat_template: str
    chat_template_kwargs: dict[str, Any]
    max_prompt_tokens: PositiveInt | None
