import io
import zipfile
from datetime import date, datetime

import openpyxl
import pandas as pd
import pytest

from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.data.sources import DataSource
from rlhf.errors import UserError
from support.prepared import data_settings, sets_of

TABLE = [["prompt", "completion", "note"], ["Q, é?", "007", None], ['Say "a"\nand b.', 42, " x"], ["S?", 1.5, "NA"]]


def workbook(formats=(), hidden=(), **sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cell, shown_as in dict(formats).items():
            sheet[cell].number_format = shown_as
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def edited(content, old, new):
    """Changes a workbook's XML into what another program writes."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(stream := io.BytesIO(), "w") as target:
        parts = {
            name: source.read(name).replace(b" />", b"/>").replace(b"<v></v>", b"<v/>") for name in source.namelist()
        }
        assert any(old in part for part in parts.values())
        for name, part in parts.items():
            target.writestr(name, part.replace(old, new), zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def values(rows):
    return [row.fault or row.values for row in rows]


@pytest.fixture
def clean(read):
    return values(read("a.csv", pd.DataFrame(TABLE[1:], columns=TABLE[0]).to_csv(index=False)))


@pytest.mark.parametrize(
    "content",
    [
        lambda: workbook(a=TABLE),
        lambda: workbook(a=[[], ["My questions"], [], *TABLE[:2], [], [" "], *TABLE[2:]], formats={"H40": "0"}),
        lambda: workbook(a=[["Notes"]], b=TABLE, hidden=["a"]),
        lambda: workbook(test=TABLE[:2], Train=TABLE),
        lambda: edited(workbook(a=TABLE), b'ref="A1:C4"', b'ref="A1:A1"'),
        lambda: edited(workbook(a=TABLE), b"\nand", b"_x000D_\nand"),
        lambda: edited(workbook(a=TABLE), b"</worksheet>", b'<extLst><ext uri="x"/></extLst></worksheet>'),
    ],
    ids=["plain", "title and gaps", "hidden sheet", "named for the split", "wrong size", "CRLF", "extension"],
)
def test_a_sheet_gives_the_rows_of_the_clean_csv(read, clean, content, recwarn):
    assert values(read("a.xlsx", content())) == clean
    assert not recwarn.list


def test_as_pandas_writes_it(read, clean):
    pd.DataFrame(TABLE[1:], columns=TABLE[0]).to_excel("a.xlsx", startrow=2)
    rows = read("a.xlsx")
    assert values(rows) == [{"column 1": str(n)} | row for n, row in enumerate(clean)]
    assert rows[0].origin == "a.xlsx (Sheet1), row 4"


@pytest.mark.parametrize(
    ("value", "shown_as", "text", "warns"),
    [
        (2.0, "General", "2", False),
        (0.1 + 0.7, "General", "0.8", False),
        (123456789012345, "General", "123456789012345", False),
        (12345678901234567890, "General", "1.23456789012346e+19", True),
        (True, "General", "TRUE", False),
        (7, "000", "007", False),
        (-1.5, "0.00", "-1.50", False),
        (0.07, "0%", "7%", False),
        (1.256, "0.00", "1.256", True),
        (0.5, "# ?/?", "0.5", True),
        (1200, '"$"#,##0', "1200", True),
        (date(2024, 1, 31), "yyyy-mm-dd", "2024-01-31", False),
        (datetime(2024, 1, 31, 13, 45), "yyyy-mm-dd hh:mm:ss", "2024-01-31 13:45:00", False),
        (date(2024, 1, 2), "d-mmm", "2024-01-02", True),
    ],
)
def test_numbers_and_dates_become_text(read, value, shown_as, text, warns):
    (row,) = read("a.xlsx", workbook({"B2": shown_as}, a=[["prompt", "label"], ["Q", value]]))
    assert (row.values["label"], bool(row.warnings)) == (text, warns)


def test_a_formula_gives_its_saved_result(read):
    content = workbook(a=[["prompt", "label"], ["Q", "=1-1"]])
    zero = edited(content, b"<v/>", b"<v>0</v>")
    for unsaved in (content, zero):  # as openpyxl and XlsxWriter leave it
        assert "a formula has no saved result (cell B2)" in read("a.xlsx", unsaved)[0].fault
    assert read("a.xlsx", edited(zero, b'fullCalcOnLoad="1"', b""))[0].values["label"] == "0"
    assert read("a.xlsx", edited(content, b'r="B2"', b'r="B2" t="str"'))[0].values["label"] == ""


@pytest.mark.parametrize(
    ("cell", "fault"), [("#DIV/0!", "the error #DIV/0! (cell B2)"), ("x" * 40_000, "was cut")], ids=["error", "cut"]
)
def test_a_cell_that_lost_its_text_makes_a_bad_row(read, cell, fault):
    assert fault in read("a.xlsx", workbook(a=[["prompt", "label"], ["Q", cell]]))[0].fault


def test_the_split_chooses_the_sheet_and_warnings_are_counted(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.xlsx").write_bytes(workbook({"B3": "d-mmm"}, easy=TABLE[:2], hard=TABLE))

    with pytest.raises(UserError, match=r"several sheets\. It has 'easy', 'hard'.*data\.split"):
        sets_of(Demonstrations, data_settings(train="a.xlsx"))
    with pytest.raises(UserError, match="no sheet 'other'"):
        sets_of(Demonstrations, data_settings(train="a.xlsx", split="other"))
    sets = sets_of(Demonstrations, data_settings(train="a.xlsx", split="hard", eval="a.xlsx", eval_split="easy"))
    assert (len(sets.train), len(sets.eval["eval/"])) == (3, 1)
    assert "1 of 3 rows have a cell that Excel holds as a date" in caplog.text


def test_a_folder_reads_workbooks_only_if_it_has_no_other_data(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(workbook(a=TABLE))
    (tmp_path / "~$a.xlsx").write_bytes(b"\x05owner")
    source = DataSource("data.train", str(tmp_path), None, None, "train")
    assert len(list(source.rows())) == 3
    (tmp_path / "a.csv").write_text("text\nT\n")
    assert values(source.rows()) == [{"text": "T"}]


@pytest.mark.parametrize(
    ("name", "part", "size", "message"),
    [
        ("a.ods", "content.xml", 1, "is an OpenDocument file.*Save it as .xlsx"),
        ("a.xlsb", "xl/workbook.bin", 1, "is a binary workbook"),
        ("a.zip", "a.csv", 1, "is a zip archive.*Unpack it"),
        ("a.xlsx", "xl/workbook.xml", 50 << 20, "unpacks past the limit"),
    ],
)
def test_other_archives_are_refused_by_name(read, name, part, size, message):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(part, b" " * size)
    with pytest.raises(UserError, match=message):
        read(name)
