import logging
from dataclasses import fields

import pytest

from support.prepared import data_settings, sets_of, written


@pytest.fixture(autouse=True)
def _heard(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rlhf"), "propagate", True)
    caplog.set_level(logging.INFO, "rlhf")


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Writes rows to a file, and gives the training records. Keywords are the shape's fields or `data` keys."""
    monkeypatch.chdir(tmp_path)

    def prepare(kind, rows, name="rows.jsonl", **keys):
        written(tmp_path / name, rows)
        own = {field.name for field in fields(kind)} | {"tokenizer"}
        options = {key: keys.pop(key) for key in own & keys.keys()}
        return list(sets_of(kind, data_settings(train=name, **keys), **options).train)

    return prepare
