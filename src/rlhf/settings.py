"""The base of every component's settings. Their defaults and descriptions are in conf/.

Only a key that released runs lack has a default in Python: the value that those runs behaved by. A run's identity
leaves such a value out, so they still resume.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationInfo, field_validator


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, given: object, info: ValidationInfo) -> object:
        wanted = cls.model_fields[str(info.field_name)].annotation
        if isinstance(given, bool) and bool not in (wanted, *get_args(wanted)):
            raise ValueError("it should not be true or false")
        return given


@dataclass(frozen=True, eq=False)
class NameIn:
    """Makes a setting that is `Annotated[str, NameIn(table)]` take only the names in that table.

    With `or_code`, it also takes the place of a user's own function, as `file.py:name`.
    """

    table: Mapping[str, object]
    or_code: bool = False

    def __get_pydantic_core_schema__(self, _: object, handler: GetCoreSchemaHandler) -> Any:
        return handler.generate_schema(
            Annotated[str, AfterValidator(self._name_or_code)] if self.or_code else Literal[*self.table]
        )

    def _name_or_code(self, value: str) -> str:
        if value not in self.table and ":" not in value:
            raise ValueError(f"it should be {', '.join(map(repr, self.table))} or your own, as file.py:name")
        return value


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings under their dotted keys. An empty mapping is a value."""
    for name, value in tree.items():
        is_branch = isinstance(value, dict) and value
        yield from leaves(value, f"{prefix}{name}.") if is_branch else [(f"{prefix}{name}", value)]
