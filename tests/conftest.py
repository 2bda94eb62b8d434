import os

# Before any Hugging Face library is imported: tests use no network.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")

import pytest
from hypothesis import settings

from support import tiny
from support.runs import Runner

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def runner(model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Runner(model_folder, tmp_path, capsys)
