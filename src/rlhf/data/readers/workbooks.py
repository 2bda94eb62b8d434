"""Reads a sheet of an Excel workbook as a table whose cells are text, as those of a CSV file are."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from itertools import chain, islice
from typing import Any

import openpyxl

from rlhf.data.readers.files import File, expansion_error
from rlhf.data.readers.rows import ReadOptions, Row
from rlhf.data.readers.tables import SAMPLE, Record, find_header, table_rows
from rlhf.errors import UserError

_LONGEST_CELL = 32767  # pandas and openpyxl cut a longer text to Excel's limit
_NEVER_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')
_CONTROL_CHARACTER = re.compile(r"_x(00[01][0-9A-F])_")
_DIGITS_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
_DATES = "have a cell that Excel holds as a date or time, which is read as in 2024-01-31 13:45:00"
_NUMBERS = "have a number that is read without its format, such as a currency, a fraction or rounding"
_LONG_NUMBERS = "have a number of over 15 digits, which is more than Excel keeps"


def read_workbook(file: File, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of the sheet that the split names, or of the only visible sheet that has cells."""
    is_uncalculated = _check_archive(file)
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")  # of the styles and rules that it skips
    with file.path.open("rb") as stream:  # openpyxl would judge a path by its suffix
        # One load gives either a cell's saved result or its formula.
        results = openpyxl.load_workbook(stream, read_only=True, keep_links=False, data_only=True)
        formulas = openpyxl.load_workbook(stream, read_only=True, keep_links=False)
        titles = {sheet.title: sheet.title for sheet in formulas.worksheets if options.split or _shows_cells(sheet)}
        if not titles:
            return
        title = options.choose(file.name, "sheet", titles)
        records = _records(results[title], formulas[title], is_uncalculated)
        if not (sample := list(islice(records, SAMPLE))):
            return
        width = max(record.width for record in sample)
        padded = (replace(each, cells=each.cells + [""] * (width - len(each.cells))) for each in chain(sample, records))
        sample, place = list(islice(padded, SAMPLE)), f"{file.name} ({title}), row"
        top = find_header(place, sample, options.header)
        yield from table_rows(place, sample, top, chain(sample, padded), "Name its last column in the header row.")


def _check_archive(file: File) -> bool:
    """Refuses what is no workbook or is too large, and returns whether its formulas have yet to be calculated."""
    with zipfile.ZipFile(file.path) as archive:
        if "content.xml" in archive.namelist():
            raise UserError(f"{file.name} is an OpenDocument file, which isn't read. Save it as .xlsx or CSV UTF-8.")
        if "xl/workbook.bin" in archive.namelist():
            raise UserError(f"{file.name} is a binary workbook, which isn't read. Save it as .xlsx or CSV UTF-8.")
        if "xl/workbook.xml" not in archive.namelist():
            raise UserError(f"{file.name} is a zip archive, and no Excel workbook. Unpack it.")
        if sum(part.file_size for part in archive.infolist()) > file.max_unpacked_size:
            raise expansion_error(file.name, "save it as CSV UTF-8")
        return bool(_NEVER_CALCULATED.search(archive.read("xl/workbook.xml")))


def _cells(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state a wrong size, and openpyxl would stop reading there
    rows: Iterator[Any] = sheet.iter_rows()
    return rows


def _shows_cells(sheet: Any) -> bool:
    return sheet.sheet_state == "visible" and any(cell.value is not None for row in _cells(sheet) for cell in row)


def _records(results: Any, formulas: Any, is_uncalculated: bool) -> Iterator[Record]:
    """Yields a sheet's rows that aren't blank. `results` and `formulas` are the same sheet, loaded both ways."""
    for number, (row, typed) in enumerate(zip(_cells(results), _cells(formulas), strict=True), 1):
        faults = [_fault(cell, given, is_uncalculated) for cell, given in zip(row, typed, strict=True)]
        read = [
            (str(given.value), None) if fault else _text(cell)
            for cell, given, fault in zip(row, typed, faults, strict=True)
        ]
        cells = [text for text, _ in read]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            row_warnings = tuple(
                (warning, "To keep what you typed, format the cells as text.") for _, warning in read if warning
            )
            yield Record(number, cells, ",".join(cells), next(filter(None, faults), None), row_warnings)


def _fault(cell: Any, typed: Any, is_uncalculated: bool) -> str | None:
    """Returns why a cell can't be trusted, such as a formula without a result, or None if it can."""
    # XlsxWriter saves 0 as the result of every formula, and openpyxl saves none. A result of "" has the type str.
    lacks_result = (cell.value is None and cell.data_type != "str") or (is_uncalculated and cell.value == 0)
    if typed.data_type == "f" and lacks_result:
        return (
            f"a formula has no saved result (cell {cell.coordinate}). Recalculate and save the workbook in Excel or "
            "LibreOffice. If the cell is meant as text that starts with =, write the data as JSONL or CSV."
        )
    if cell.data_type == "e":
        return f"a cell holds the error {cell.value} (cell {cell.coordinate}). Mend or remove the row."
    if isinstance(cell.value, str) and len(cell.value) == _LONGEST_CELL:
        return f"a text was cut at Excel's limit of {_LONGEST_CELL} characters (cell {cell.coordinate}). Use JSONL."
    return None


def _text(cell: Any) -> tuple[str, str | None]:
    """Returns the cell as text, and a reason to warn if the sheet may show it otherwise."""
    match cell.value:
        case None:
            return "", None
        case bool(truth):
            return str(truth).upper(), None
        case int(number) | float(number):
            return _number(number, cell.number_format)
        case datetime() | date() | time() | timedelta() as moment:
            text = str(moment).removesuffix(" 00:00:00") if "h" not in cell.number_format.lower() else str(moment)
            return text, None if cell.number_format.lower().replace("\\", "").startswith("yyyy-mm-dd") else _DATES
    text = _CONTROL_CHARACTER.sub(lambda found: chr(int(found[1], 16)), str(cell.value))
    return text.replace("\r\n", "\n").replace("\r", "\n"), None


def _number(number: float, shown_as: str) -> tuple[str, str | None]:
    """Returns the number to Excel's 15 digits, with its format's zeros or % sign if those lose none of them."""
    plain = str(number) if isinstance(number, int) else f"{number:.15g}"
    if abs(number) >= 10**15:
        return plain, _LONG_NUMBERS
    if digits := _DIGITS_FORMAT.fullmatch(shown_as):
        _, decimals, percent = digits.groups("")
        value = float(f"{number * (100 if percent else 1):.15g}")
        text = f"{value:0{(value < 0) + len(shown_as) - len(percent)}.{len(decimals)}f}"
        if float(text) == value:
            return text + percent, None
        return f"{value:.15g}{percent}", _NUMBERS
    return plain, None if shown_as in ("General", "@") else _NUMBERS
