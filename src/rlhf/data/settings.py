"""The types of the `data` config keys. conf/config.yaml has their defaults and says what each does."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rlhf.errors import UserError
from rlhf.settings import Settings

Name = Annotated[str, Field(min_length=1)]


class ColumnSettings(Settings):
    """The keys of `data.columns`, which name the column of each field. None means to look for the usual names."""

    prompt: str | None = None
    label: str | None = None
    completion: str | None = None
    messages: str | None = None
    input: str | None = None
    system: str | None = None
    tools: str | None = None
    text: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    chosen_reward: str | None = None
    rejected_reward: str | None = None
    margin: str | None = None
    steps: str | None = None
    images: str | None = None


class _DataColumns(ColumnSettings):
    """`data.columns` itself. Every stored config has `prompt` and `label`, so those need no default here."""

    prompt: str | None
    label: str | None


class SourceSettings(Settings):
    """One entry in a list of data sources. A key that it leaves as None is taken from the `data` keys."""

    path: Name
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: list[str] | None = None
    columns: ColumnSettings = ColumnSettings()


Sources = Name | Annotated[list[Name | SourceSettings], Field(min_length=1)]


class DataSettings(Settings):
    """The `data` section of the config."""

    # Keys that say how rows are prepared and not what they become.
    operational: ClassVar[frozenset[str]] = frozenset(
        {"max_bad_share", "processes", "cache_dir", "allow_image_urls", "max_image_pixels"}
    )

    train: Sources
    weights: list[PositiveFloat] | None = None
    subset: str | None
    split: str | None
    revision: str | None = None
    eval: Sources | dict[str, Sources] | None
    eval_subset: str | None
    eval_split: str | None
    eval_revision: str | None = None
    eval_rows: PositiveInt | None
    holdout: PositiveInt | Annotated[float, Field(gt=0, lt=1)] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: list[str] | None = None
    columns: _DataColumns
    step_marker: Name = "ки"
    input_template: str | None = None
    system_prompt: str | None = None
    chat_template: str
    chat_template_kwargs: dict[str, Any]
    max_prompt_tokens: PositiveInt | None
    max_tokens: Annotated[int, Field(ge=2)] | None = None
    overlong: Literal["drop", "truncate", "error"] = "drop"
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.01
    allow_image_urls: bool = False
    max_image_pixels: PositiveInt = 64_000_000
    processes: PositiveInt | None = None
    cache_dir: str | None = None

    @model_validator(mode="after")
    def _check_one_weight_per_source(self) -> Self:
        count = 1 if isinstance(self.train, str) else len(self.train)
        if self.weights is not None and len(self.weights) != count:
            raise UserError(f"data.weights has {len(self.weights)} entries, and data.train {count}. Give one for each.")
        return self
