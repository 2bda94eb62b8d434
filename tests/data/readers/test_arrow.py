import gzip
from datetime import datetime, timedelta
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlhf.data.readers.rows import MAX_ROW_SIZE
from rlhf.errors import UserError

ROWS = [{"prompt": [{"role": "user", "content": f"00{n}"}], "ids": [n], "raw": b"\0"} for n in range(600)]


@pytest.mark.parametrize("writer", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_each_container_plain_and_compressed(read, writer):
    table = pa.Table.from_pylist(ROWS)
    with writer("a", table.schema) as out:
        out.write_table(table)
    for rows in (read("a"), read("a", gzip.compress(Path("a").read_bytes()))):
        assert [row.values for row in rows] == ROWS
        assert rows[-1].origin == "a, row 600"


def test_values_are_plain_python(read):
    when, span = datetime(2024, 1, 2), timedelta(seconds=3)
    columns = {
        "when": pa.array([[when]], pa.list_(pa.timestamp("ns"))),
        "span": pa.array([span], pa.duration("ns")),
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), "a.parquet")
    assert repr(read("a.parquet")[0].values) == repr({"when": [when], "span": span, "map": {"a": 1}})


def test_what_datasets_stores_as_json_is_decoded(read):
    rows = [{"answer": 42, "tools": [{"call": {"a": 1}}]}, {"answer": "1/2", "tools": [{"call": {"b": 2}}]}]
    features = datasets.Features(answer=datasets.Json(), tools=datasets.List({"call": datasets.Json()}))
    table = datasets.Dataset.from_list(rows, features=features)
    table.to_parquet("a.parquet")
    table.save_to_disk("saved")
    assert [row.values for row in read("a.parquet") + read("saved")] == rows * 2


def test_a_huge_row_is_refused(read):
    pq.write_table(pa.table({"text": ["a", "x" * MAX_ROW_SIZE]}), "a.parquet")
    with pytest.raises(UserError, match="row 2: this row is over the limit"):
        read("a.parquet")
