"""Finds the column that holds each field of a row, such as the prompt, from `data.columns` or from its usual names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlhf.data.column_names import USUAL_NAMES, plain_name
from rlhf.data.settings import ColumnSettings
from rlhf.data.sources import DataSource, Row
from rlhf.errors import UserError, did_you_mean

_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_MAX_COLUMNS = 2000
_MAX_NESTING = 3

Path = tuple[str, ...]


@dataclass(frozen=True)
class Column:
    """One column of a data source, perhaps nested in objects. Calling it with a row returns that row's cell."""

    path: Path
    example: Any  # the first value that isn't empty, or else the first that isn't null
    is_named: bool  # by the user

    def __str__(self) -> str:
        return repr(".".join(self.path))

    @cached_property
    def name(self) -> str:
        """The last part of the path, in the form in which names are compared."""
        return plain_name(self.path[-1])

    def __call__(self, row: Row) -> Any:
        value: Any = row.values
        for name in self.path:
            value = value.get(name) if isinstance(value, dict) else None
        return value


class Columns:
    """All the columns that any row of a source has, and a record of which field each has been taken for.

    Building it takes one pass over the rows. Case, and spaces round a name, don't count when names are compared.
    """

    def __init__(self, source: DataSource, rows: Iterable[Row], named: ColumnSettings) -> None:
        self.source = source
        self.taken: dict[str, Column] = {}
        self.warnings: list[str] = []
        self.rows = 0
        self.first_fault: str | None = None
        self._named = named.model_dump()
        self._examples: dict[Path, Any] = {}
        for row in rows:
            self.rows += 1
            self.first_fault = self.first_fault or (row.fault and f"{row.origin}: {row.fault}")
            self._note(row.values, ())
        self.names = [path[0] for path in self._examples if len(path) == 1]
        if len(self.names) > _MAX_COLUMNS:
            raise UserError(f"{source.key}: {source.location} has over {_MAX_COLUMNS} columns. Keep the needed ones.")

    def _note(self, values: Mapping[str, Any], above: Path) -> None:
        """Records the columns of one row or nested object, with the best example of each so far."""
        for name, value in values.items():
            path = (*above, str(name))
            is_better = (known := self._examples.get(path)) is None or (value and not known)
            if is_better and len(self._examples) <= _MAX_COLUMNS * (1 if above else 2):
                self._examples[path] = value
            if isinstance(value, dict) and len(path) < _MAX_NESTING:
                self._note(value, path)

    @property
    def others(self) -> list[str]:
        """The names of the columns that no field has taken."""
        taken = {column.path[0] for column in self.taken.values()}
        return [name for name in self.names if name not in taken]

    def unread_warnings(self) -> list[str]:
        """Returns a warning for each column that the user would expect to be read, but that no field has taken."""
        named = [field for field, name in self._named.items() if name and field not in self.taken]
        media = [name for name in self.others if plain_name(name) in _MEDIA and self._examples[name,]]
        return [
            *(f"data.columns.{field} isn't read, with this algorithm and these columns. Drop it." for field in named),
            *(f"{name!r} isn't shown to the model, which gets text only." for name in media),
        ]

    def peek(self, name: str) -> Any:
        """Returns an example of a column's values, without taking the column for a field."""
        return next((self._examples[path] for path in self._matching(name)), None)

    def describe(self) -> str:
        """Says which column each field was found in, for the log."""
        fields = ", ".join(f"{field} in {column}" for field, column in self.taken.items())
        return f"{fields}. Other columns: {_listed(self.others)}" if self.others else fields

    def is_named(self, *fields: str) -> bool:
        """Tells whether `data.columns` names a column for any of these fields."""
        return any(self._named.get(field) for field in fields)

    def has(self, name: str) -> bool:
        return bool(self._matching(name))

    def _matching(self, name: str) -> list[Path]:
        exact = [path for path in self._examples if ".".join(path) == name]
        return exact[:1] or [path for path in self._examples if plain_name(".".join(path)) == plain_name(name)]

    def find(self, field: str, usual: Sequence[str] | None = None) -> Column | None:
        """Takes the column for a field and returns it, or returns None if the source has none.

        That is the column that `data.columns` names, or else the first of the `usual` names that no other field has
        taken. Naming a field's column as "" turns the field off.
        """
        if (name := self._named.get(field)) is not None:
            if name and not self.has(name):
                raise UserError(
                    f"data.columns.{field}: {self.source.location} has no column {name!r}. "
                    f"Its columns are {_listed(self.names)}.{did_you_mean(name, map('.'.join, self._examples))}"
                )
            return self._take(field, self._matching(name)) if name else None
        busy = {column.path for other, column in self.taken.items() if other != field}
        busy |= {path for name in self._named.values() if name for path in self._matching(name)}
        for names in usual or USUAL_NAMES.get(field, [field]):
            if paths := [path for name in names.split() for path in self._matching(name) if path not in busy]:
                return self._take(field, paths)
        return None

    def require(self, field: str, usual: Sequence[str] | None = None) -> Column:
        """Takes the column for a field as `find` does, but raises if the source has none."""
        if (column := self.find(field, usual)) is None:
            raise self.missing_error(field)
        return column

    def missing_error(self, field: str) -> UserError:
        return UserError(
            f"{self.source.key}: {self.source.location} has no {field} column. Its columns are {_listed(self.names)}.\n"
            f"Name the right one with data.columns.{field}=NAME."
        )

    def _take(self, field: str, paths: list[Path]) -> Column:
        if len(paths) > 1:
            choices = " or ".join(f"data.columns.{field}={'.'.join(path)}" for path in paths)
            raise UserError(
                f"{self.source.key}: several columns of {self.source.location} could be the {field}. Its columns are "
                f"{_listed(self.names)}.\nChoose with {choices}."
            )
        self.taken[field] = Column(paths[0], self._examples[paths[0]], self.is_named(field))
        return self.taken[field]


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:20]) + (" and more" if names[20:] else "")
