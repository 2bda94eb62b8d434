import bz2
import gzip
import lzma
import pickle

import pyarrow as pa
import pytest

from rlhf.data.readers.rows import MAX_ROW_SIZE
from rlhf.errors import UserError

TEXTS = {
    "a.txt": "007\r\n\r\n café\r\n",
    "a.csv": "text\r\n007\r\n café\r\n",
    "a.jsonl": '{"text": "007"}\r\n\r\n{"text": " café"}',
    "a.json": '[{"text": "007"},\r\n\r\n{"text": " café"}]',
}
ROWS = [{"text": "007"}, {"text": " café"}]


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_setting(read, name, encoding):
    assert [row.values for row in read(name, TEXTS[name].encode(encoding))] == ROWS


@pytest.mark.parametrize("name", TEXTS)
def test_another_encoding_must_be_named_and_a_mark_wins_over_it(read, name):
    with pytest.raises(UserError, match=r"line 3: this isn't UTF-8.*data\.encoding=cp1252"):
        read(name, TEXTS[name].encode("cp1252"))
    assert [row.values for row in read(name, encoding="cp1252")] == ROWS
    assert [row.values for row in read(name, TEXTS[name].encode("utf-8-sig"), encoding="cp1252")] == ROWS


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("suffix", "codec"), [(".gz", "gzip"), (".zst", "zstd")])
def test_compressed_files(read, name, suffix, codec):
    data = TEXTS[name].encode()
    packed = b"".join(pa.compress(part, codec, asbytes=True) for part in (data[:9], data[9:]))
    assert [row.values for row in read(name + suffix, packed)] == ROWS
    with pytest.raises(UserError, match="cut short"):
        read(name + suffix, packed[:-3])


@pytest.mark.parametrize(
    ("name", "pack"),
    [("a.csv.bz2", bz2.compress), ("a.csv.xz", lzma.compress), ("a.csv", gzip.compress), ("a.csv.gz", bytes)],
)
def test_the_contents_tell_the_compression(read, name, pack):
    assert [row.values for row in read(name, pack(TEXTS["a.csv"].encode()))] == ROWS


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_an_endless_line_is_refused(read, name):
    with pytest.raises(UserError, match="line 1: this row is over the limit"):
        read(name, "x" * (MAX_ROW_SIZE + 1))


def test_a_bomb_is_refused(read):
    with pytest.raises(UserError, match="unpacks past the limit"):
        read("a.jsonl.gz", gzip.compress(b"\n" * 10**7) * 100)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.xlsx", b"PK\x03\x04", {}, "can't read a.xlsx(.|\n)*cut short"),
        ("a.xls", b"\xd0\xcf\x11\xe0", {}, "an old .xls workbook.*Save it as .xlsx"),
        ("a.pkl", pickle.dumps(ROWS), {}, "is a pickle"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", {}, "git lfs pull"),
        ("a.parquet", "PAR1", {}, "can't read a.parquet"),
        ("a.dat", "a,b", {}, "format is unknown"),
        ("a.txt", "text\n\0\0", {}, "line 2: this has NUL bytes"),
        ("a.txt", "a", {"encoding": "ansi1"}, "data.encoding: ansi1 is unknown"),
        ("a.csv", "a", {"delimiter": "::"}, "data.delimiter"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, options, message):
    with pytest.raises(UserError, match=message):
        read(name, content, **options)


@pytest.mark.parametrize("name", TEXTS)
def test_utf8_is_not_garbled_by_an_encoding_meant_for_another_file(read, name):
    assert [row.values for row in read(name, TEXTS[name], encoding="cp1252")] == ROWS


def test_json_lines_named_as_text_are_read_as_json(read):
    assert [row.values for row in read("a.txt", TEXTS["a.jsonl"].encode())] == ROWS
    assert [row.values for row in read("a.txt", b"{braces}: stay")] == [{"text": "{braces}: stay"}]
