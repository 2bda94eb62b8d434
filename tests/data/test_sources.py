import json
import os
from dataclasses import replace
from pathlib import Path

import datasets
import pytest

from rlhf.data.sources import DataSource
from rlhf.errors import UserError


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def source(location, subset=None, split=None, default="train"):
    return DataSource("data.train", location, subset, split, default)


def column(*arguments, **options):
    return [row.values["a"] for row in source(*arguments, **options).rows()]


def test_a_glob_is_read_in_order_and_a_real_name_wins_over_it():
    write(
        {"d/2.csv": "a\n002", "d/1.jsonl": '{"a": 1}', "d/x/3.csv": "a\n3", "d/.hidden.csv": "a\n4", "[d].csv": "a\n5"}
    )
    assert column("d/*") == [1, "002"]
    assert column("d/**/*.csv") == ["002", "3"]
    assert column("[d].csv") == ["5"]


def test_a_folder_without_splits_gives_every_format_as_typed(caplog):
    write({"d/a.csv": "a\n007", "d/b.jsonl": '{"a": 1}\n{"a": "x"}', "d/README.md": "Sums", "d/LICENSE.txt": "Free"})
    assert column("d") == column("d", default="test") == ["007", 1, "x"]
    assert [row.origin for row in source("d").rows()] == ["d/a.csv, line 2", "d/b.jsonl, line 1", "d/b.jsonl, line 2"]
    assert "d/LICENSE.txt" in caplog.text


def test_names_tell_the_splits_and_folders_the_subsets(caplog):
    write({"d/en/my_train.csv": "a\n1", "d/en/test.csv": "a\n2", "d/en/more.csv": "a\n3", "d/fr/train.csv": "a\n4"})
    assert (column("d/en"), column("d/en", default="test"), column("d", "fr")) == (["1"], ["2"], ["4"])
    assert "1 files are in no split and aren't read, the first d/en/more.csv" in caplog.text


def test_a_card_tells_subsets_and_splits():
    card = [{"config_name": n, "data_files": [{"split": "held", "path": f"{n}-*.csv"}]} for n in ("en", "fr")]
    write({"d/README.md": f"---\nconfigs: {json.dumps(card)}\n---\n", "d/en-0.csv": "a\n1", "d/fr-0.csv": "a\n007"})
    assert column("d", "fr", "held") == ["007"]
    with pytest.raises(UserError, match=r"\['en', 'fr'\]"):
        column("d")


def test_what_save_to_disk_wrote():
    train, test = (datasets.Dataset.from_dict({"a": a}) for a in (["007", "2", "3"], ["4"]))
    datasets.DatasetDict(train=train, test=test).save_to_disk("d", num_shards={"train": 2, "test": 1})
    assert column("d") == column("d/train", default="test") == ["007", "2", "3"]
    assert column("d", split="test") == ["4"]


def test_the_digest_follows_contents_names_and_options():
    write({"d/a.csv": "a\n1"})
    files = source("d/*")
    assert files.digest() == replace(files, key="data.eval").digest()
    options = [{}, {"encoding": "cp1252"}, {"delimiter": ";"}, {"header": ("b",)}]
    seen = {replace(files, **each).digest() for each in options}
    write({"d/a.csv": "a\n2"})
    seen.add(files.digest())
    Path("d/a.csv").rename("d/b.csv")
    seen |= {files.digest(), *(source("generated:addition", split=split).digest() for split in ("train", "test"))}
    assert len(seen) == 8


def test_rows_stream_and_repeat():
    Path("a.jsonl").write_bytes(b'{"a": 1}\n' * 200_000 + b"\xff")
    files = source("a.jsonl")
    assert next(files.rows()) == next(files.rows())
    with pytest.raises(UserError, match="line 200001"):
        list(files.rows())


@pytest.mark.parametrize("use", [DataSource.digest, lambda source: list(source.rows())])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["d/tran.csv"], "no file d/tran.csv. Did you mean d/train.csv"),
        (["d/*.json"], r"no file d/\*.json"),
        (["d/train.csv", None, "test"], "no subsets or splits"),
        (["d", None, "test"], "has no split test. It has train"),
        (["d", "en"], "has no subset en"),
        (["scripted"], "has no data files"),
        (["pipe"], "is a pipe"),
        (["nobody/nothing"], "can't load nobody/nothing"),
        (["generated:sums"], "no generated task sums"),
        (["generated:addition", None, "dev"], "has no split dev"),
    ],
)
def test_a_missing_source_is_named(use, arguments, message):
    write({"d/train.csv": "a\n1", "scripted/scripted.py": "raise SystemExit"})
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=f"^data.train: .*{message}"):
        use(source(*arguments))
