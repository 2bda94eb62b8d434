import pytest

from rlhf.data.sources import DataSource


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Writes a file, and gives its rows."""
    monkeypatch.chdir(tmp_path)

    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(DataSource("data.train", name, None, None, "train", **options).rows())

    return read
