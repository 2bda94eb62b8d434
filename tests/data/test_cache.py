import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from rlhf.data import cache
from rlhf.data.preprocessing import ChunkPreprocessor
from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.data.shapes.prompts import Prompts
from rlhf.errors import UserError
from support import tiny
from support.prepared import A, U, chat, data_settings, sets_of, shown, written

ROWS = [{"prompt": "Q", "completion": "R", "other": "X"}]
ONE = [f"<s>{U}Q</s>{A}«R</s>»"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def writes(monkeypatch):
    paths, write = [], cache.CachedSource._write
    monkeypatch.setattr(cache.CachedSource, "_write", lambda self, path: (paths.append(path), write(self, path)))
    return paths


def test_a_second_start_prepares_nothing(prepare, writes):
    assert shown(prepare(Demonstrations, ROWS)) == ONE
    assert shown(prepare(Demonstrations, ROWS, tokenizer=tiny.tokenizer(), processes=2, max_bad_share=0.5)) == ONE
    assert len(writes) == 1


def test_changed_data_is_noticed_at_the_same_size_and_time(prepare, tmp_path):
    prepare(Demonstrations, ROWS)
    before = (path := tmp_path / "rows.jsonl").stat()
    path.write_text(path.read_text().replace("R", "S"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shown(sets_of(Demonstrations, data_settings(train=path.name)).train) == [ONE[0].replace("R", "S")]


def with_another_token():
    (tokenizer := tiny.tokenizer()).add_tokens(["TT"])
    return tokenizer


@pytest.mark.parametrize(
    "change",
    [
        {"tokenizer": with_another_token()},
        {"tokenizer": tiny.tokenizer(tiny.TEMPLATE.replace("m.content", "m.content ~ '.'"))},
        {"chat_template_kwargs": {"bos_token": ""}},
        {"system_prompt": "Be"},
        {"input_template": "({})"},
        {"columns": {"messages": "other"}},
        {"last_turn_only": True},
        {"limit": 13},
        {"overlong": "drop"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_key_covers_what_shapes_the_tokens(prepare, change):
    def tokens(**keys):
        rows = [{"messages": chat("Q", "R", "S", last), "other": chat("Q", "X")} for last in ("TT", "T" * 30)]
        examples = prepare(Demonstrations, rows, **{"limit": 30, "overlong": "truncate"} | keys)
        return shown(examples, with_another_token()), [
            example.groups[0].branches[0].token_ids.tolist() for example in examples
        ]

    assert tokens() != tokens(**change) == tokens(**change, cache_dir="fresh")


def test_a_template_file_that_is_edited(prepare, tmp_path):
    for mark in "#%":
        (tmp_path / "own.jinja").write_text(mark + tiny.TEMPLATE)
        examples = prepare(Demonstrations, ROWS, tokenizer=tiny.tokenizer(), chat_template="own.jinja")
        assert shown(examples) == [mark + ONE[0]]


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_file_cut_short_is_made_again(prepare, folder, writes, kept):
    prepare(Demonstrations, ROWS)
    os.truncate(writes[0], int(writes[0].stat().st_size * kept))
    (killed := writes[0].with_suffix(".killed.partial")).touch()
    os.utime(killed, (0, 0))
    (another_nodes := writes[0].with_suffix(".live.partial")).touch()
    assert shown(prepare(Demonstrations, ROWS)) == ONE
    assert len(writes) == 2
    assert list(folder.glob("*.partial")) == [another_nodes]


def test_a_failed_preparation_leaves_nothing(prepare, folder):
    with pytest.raises(UserError, match="over 3"):
        prepare(Demonstrations, ROWS, limit=3, overlong="error")
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


def test_a_folder_that_cannot_be_written(prepare):
    with pytest.raises(UserError, match=r"(?s)can't prepare it in .*Set data\.cache_dir"):
        prepare(Demonstrations, ROWS, cache_dir="rows.jsonl/cache")


def test_no_code_runs_from_a_cache_file(prepare, writes, tmp_path):
    class Planted:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    prepare(Demonstrations, ROWS)
    stored = pa.ipc.open_file(writes[0].read_bytes())
    with pa.ipc.new_file(writes[0], stored.schema) as writer:
        batch = pa.record_batch([[pickle.dumps(Planted())], [1], [1]], stored.schema)
        writer.write_batch(batch, stored.get_batch_with_custom_metadata(1).custom_metadata)
    with pytest.raises(UserError, match=r"damaged .* has no place in prepared data"):
        prepare(Demonstrations, ROWS)
    assert not (tmp_path / "ran").exists()


def test_every_type_of_a_column_comes_back(prepare):
    moment = datetime(2020, 1, 2, 3, tzinfo=UTC)
    row = {"prompt": "Q", "at": moment, "on": date(2020, 1, 2), "for": moment - moment, "time": moment.time()}
    row |= {"price": Decimal("1.50"), "raw": b"\0", "nested": {"list": [1.5, None]}}
    assert prepare(Prompts, [row], "rows.parquet")[0].columns == row


def test_several_processes_give_what_one_does(tmp_path, caplog):
    rows = [{"prompt": f"Q{n}", "completion": "R" * (n % 301)} for n in range(1500)]
    path, found = written(tmp_path / "rows.jsonl", rows), []
    for processes in (1, 2):
        caplog.clear()
        settings = data_settings(train=path, processes=processes, cache_dir=str(tmp_path / str(processes)))
        sets = sets_of(Demonstrations, settings, limit=20)
        found.append((shown(sets.train), sets.fingerprint, caplog.messages))
    assert found[0] == found[1]
    assert found[0][0][0] == f"<s>{U}Q1</s>{A}«R</s>»"


def test_a_process_that_dies_is_reported(prepare, monkeypatch):
    monkeypatch.setattr(ChunkPreprocessor, "__call__", lambda *_: os._exit(1))
    with pytest.raises(UserError, match=r"died.*data\.processes"):
        prepare(Demonstrations, ROWS, processes=2)


def test_two_that_start_together_prepare_once(tmp_path, writes, monkeypatch):
    both_found_none, lock = threading.Barrier(2, timeout=60), cache.FileLock
    monkeypatch.setattr(cache, "FileLock", lambda path: (both_found_none.wait(), lock(path))[1])
    settings = data_settings(train=written(tmp_path / "rows.jsonl", ROWS))
    with ThreadPoolExecutor(2) as pool:
        starts = [pool.submit(sets_of, Demonstrations, settings, tokenizer=tiny.tokenizer()) for _ in range(2)]
    assert [shown(start.result().train) for start in starts] == [ONE, ONE]
    assert len(writes) == 1
