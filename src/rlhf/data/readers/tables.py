"""Reads CSV and TSV as spreadsheets save them, and finds the header and rows of any table. Every cell stays text."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from statistics import mode

from rlhf.data.readers.files import TextFile
from rlhf.data.readers.rows import MAX_ROW_SIZE, Row, RowWarning, too_large_error
from rlhf.errors import UserError

log = logging.getLogger(__name__)

SAMPLE = 100
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_TOTAL = re.compile(r"(Grand )?(Totals?|TOTALS?):?[\d\s.,%+-]*")
_PLAIN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_VALUE = re.compile(
    r"[-+]?[.,]?\d[\d.,:/eE+-]*%?|.* .*[.?!]|(\S+\s+){8}.*|[\[{].*", re.DOTALL
)  # number, sentence, JSON


class _BadQuote(UserError):
    """Raised when a quoted cell doesn't end as CSV requires."""

    pass


@dataclass(frozen=True)
class Record:
    """A line of a table that isn't blank, before it is known to be a title, the header or a row."""

    line: int
    cells: list[str]
    typed: str
    fault: str | None = None
    warnings: tuple[RowWarning, ...] = ()

    @property
    def width(self) -> int:
        """The number of cells, not counting empty ones at the end."""
        return max(n for n, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def is_plain_header(self) -> bool:
        """Whether every cell looks like a column name in snake_case."""
        return all(_PLAIN_NAME.fullmatch(cell.strip()) for cell in self.cells if cell.strip())


def read_table(text: TextFile, usual: str, delimiter: str | None, header: tuple[str, ...] | None) -> Iterator[Row]:
    """Yields the rows of a CSV or TSV file. `usual` is the delimiter that the file's suffix suggests."""
    csv.field_size_limit(2 * MAX_ROW_SIZE)
    hint = _EXCEL_HINT.fullmatch(next(text.lines(), (1, ""))[1])
    delimiter = delimiter or (hint[1] if hint else _delimiter(text, usual))
    quoted = delimiter != "\t" or _quotes_cells(text, has_header=header is None)
    if not (sample := _sample(text, delimiter, quoted)):
        return
    top = find_header(place := f"{text.name}, line", sample, header)
    if spaced := not header and top.width > 1 and all(name.startswith(" ") for name in top.cells[1:]):
        sample = _sample(text, delimiter, quoted, spaced)
        top = find_header(place, sample, None)
    fix = f"Put a cell that holds {delimiter!r} or a line break in double quotes, or set data.delimiter."
    yield from table_rows(place, sample, top, _records(text, delimiter, quoted, spaced), fix)


def table_rows(place: str, sample: list[Record], top: Record, records: Iterable[Record], fix: str) -> Iterator[Row]:
    """Yields the rows under the header `top`.

    `place` precedes a row's number in messages, and `fix` is the advice for a row with too many or too few cells.
    """
    if top.line > sample[0].line:
        log.info("%s %d is the header. What stands above it is left out as a title.", place, top.line)
    names = [name if name.strip() else f"column {n}" for n, name in enumerate(top.cells[: top.width], 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{place} {top.line or 1}: two columns are named {repeated[0]!r}. Rename one.")
    width, widths = len(names), {len(names), len(top.cells), mode(len(record.cells) for record in sample)}
    for record, following in pairwise(chain(records, [top])):
        origin, cells = f"{place} {record.line}", record.cells
        if record.line <= top.line or (cells == top.cells and width > 1):  # joined files repeat their header
            continue
        if record.line == sample[0].line and [c.strip().lower() for c in cells] == [
            name.strip().lower() for name in names
        ]:
            continue
        if following is top and width > 1 and _TOTAL.fullmatch(" ".join(cells)):
            yield Row(origin, {}, "this is a spreadsheet's row of totals. Remove it.", is_text=True)
        elif record.fault:
            yield Row(origin, {}, record.fault, is_text=True)
        elif len(cells) == width or (len(cells) > width and len(cells) in widths and record.width <= width):
            yield Row(origin, dict(zip(names, cells, strict=False)), is_text=True, warnings=record.warnings)
        else:
            yield Row(origin, {}, f"this row has {len(cells)} cells for {width} columns. {fix}", is_text=True)


def _records(text: TextFile, delimiter: str, quoted: bool, spaced: bool = False) -> Iterator[Record]:
    """Yields the table's records that aren't blank. With `spaced`, a space after a delimiter is no part of a cell."""
    start, size = 1, 0
    typed: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in text.lines():
            typed.append(line)
            if (size := size + len(line)) > MAX_ROW_SIZE:
                raise too_large_error(f"{text.name}, line {start}")
            yield "\n" if number == 1 and _EXCEL_HINT.fullmatch(line) else line

    quote = '"' if quoted else None
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, quotechar=quote, skipinitialspace=spaced, strict=True):
            if "".join(cells).strip():
                yield Record(start, cells, "".join(typed))
            start, size = start + len(typed), 0
            typed.clear()
    except csv.Error as error:
        raise _BadQuote(
            f"{text.name}, line {start}: a cell opens with a quote, and doesn't end with one ({error}). "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from error


def _sample(text: TextFile, delimiter: str, quoted: bool, spaced: bool = False) -> list[Record]:
    return list(islice(_records(text, delimiter, quoted, spaced), SAMPLE))


def _delimiter(text: TextFile, usual: str) -> str:
    """Returns the delimiter that splits the most lines into the same number of cells, the header among them."""
    lines = [line for _, line in islice(text.lines(), SAMPLE) if line.strip()]
    if not lines or _PLAIN_NAME.fullmatch(lines[0].strip('" \n')):
        return usual

    def fit(delimiter: str) -> tuple[bool, int]:
        rows = list(csv.reader(lines, delimiter=delimiter))
        is_named = len(rows[0]) > 1 and all(_PLAIN_NAME.fullmatch(cell.strip().lower()) for cell in rows[0])
        alike = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        return is_named, alike if 2 * alike >= len(rows) else 0

    return max([usual, *",;\t|"], key=fit)


def _quotes_cells(text: TextFile, has_header: bool) -> bool:
    """Tells whether quotes in a TSV file enclose cells, as spreadsheets write them, or are text, as most programs do.

    The first row that fits only one of the two decides.
    """
    width, only_commas = 0, True
    with suppress(_BadQuote):
        for record in _records(text, "\t", quoted=True):
            is_header, width = has_header and not width, max(width, len(record.cells))
            if '"' not in record.typed:
                continue
            inside = [cell for cell in record.cells if '"' + cell.replace('"', '""') + '"' in record.typed]
            if any('"' in cell and cell not in inside for cell in record.cells):
                return False
            if "\n" in "".join(inside):  # or two stray quotes, which join rows that are whole
                return width == 1 or any(line.count("\t") != width - 1 for line in record.typed.strip("\n").split("\n"))
            if is_header or any('"' in cell or "\t" in cell for cell in inside):
                return True
            only_commas &= all("," in cell for cell in inside)  # Excel quotes those too
        return only_commas
    return False


def find_header(place: str, sample: list[Record], given: tuple[str, ...] | None) -> Record:
    """Returns the given names, or else the first row that is as wide as the table. What stands above it is a title."""
    if given:
        return Record(0, list(given), "")
    widths = [record.width for record in sample]
    least = max(mode(reversed(widths)), min(2, max(widths), mode(len(record.cells) for record in sample)))
    wide = next(record for record in sample if record.width >= least)
    under = next((record for record in sample if record.line > wide.line), wide)
    if "" in wide.cells[1 : under.width] and under.is_plain_header and not wide.is_plain_header:
        wide = under  # merged cells above it group the columns
    top = sample[0] if sample[0].is_plain_header and not wide.is_plain_header else wide
    below = [record.cells for record in sample if record.line > top.line and record.cells != top.cells]
    recurs = any(name.strip() and name == cell for cells in below for name, cell in zip(top.cells, cells, strict=False))
    if not top.is_plain_header and (recurs or any(_VALUE.fullmatch(cell.strip()) for cell in top.cells)):
        raise UserError(
            f"{place} {top.line}: this looks like a row, not a header: {top.typed.strip()!r:.100}\n"
            f"Add a header line, or name the {top.width} columns in order: data.header=[NAME,NAME,...]."
        )
    return top
