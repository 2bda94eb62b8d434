"""mds.tar.gz holds `row(0)` to `row(2)` as MDSWriter of mosaicml-streaming 0.13.0 wrote them, under each codec."""

import struct
import tarfile
from decimal import Decimal
from pathlib import Path

import pytest

from rlhf.data.sources import DataSource
from rlhf.errors import UserError


def row(n):
    arrays = {"any": [[n], [300]], "ids": [n, 1], "pair": [[1.0, 1.0]], "prompt": struct.pack("<2q", n, 2)}
    return arrays | {"answer": "é" * n, "reward": 0.5, "n": -n, "info": {"a": [n]}, "price": Decimal("1.50")}


@pytest.fixture(autouse=True)
def _shards(tmp_path):
    with tarfile.open(Path(__file__).with_name("mds.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")


@pytest.mark.parametrize("folder", ["plain", "zstd", "gz", "bz2", "br", "snappy", "zs*/index.json"])
def test_shards_give_plain_values(read, folder):
    rows = [each.values for each in read(folder)]
    assert repr(rows) == repr([dict(sorted(row(n).items())) for n in range(3)])


def test_folders_of_shards_are_splits(tmp_path):
    assert len(list(DataSource("data.train", str(tmp_path), None, "gz", "train").rows())) == 3


def test_a_pickle_is_refused(read):
    with pytest.raises(UserError, match="the column 'x' is a pickle"):
        read("pickled")


def test_a_changed_or_missing_shard_is_noticed(read):
    source, shard = DataSource("data.train", "plain", None, None, "train"), Path("plain/shard.00001.mds")
    before = source.digest()
    shard.write_bytes(shard.read_bytes()[:-1])
    assert source.digest() != before
    with pytest.raises(UserError, match="cut short"):
        read("plain")
    shard.unlink()
    with pytest.raises(UserError, match=r"00001\.mds, which is missing"):
        source.digest()
