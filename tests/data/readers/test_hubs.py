"""The real clients, each in a process of its own, against a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from rlhf.data.sources import DataSource
from rlhf.errors import UserError
from rlhf.models.files import locate

CARD = [{"config_name": "main", "data_files": [{"split": s, "path": f"{s}.csv"} for s in ("train", "test")]}]
COMMITS = {"v1": "1" * 40, "v2": "2" * 40}
PRELUDE = """
import json, os, sys

def stay_on_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect") and "'127.0.0.1'" not in repr(arguments):
        print("Reached for", arguments, file=sys.stderr)
        os._exit(3)

sys.addaudithook(stay_on_loopback)
from rlhf.data.sources import DataSource
from rlhf.errors import UserError

def load(name, revision, split=None):
    source = DataSource("data.train", name, "main", split, "train", revision)
    try:
        return [source.digest(), *([row.origin, row.values] for row in source.rows())]
    except UserError as error:
        return str(error)
"""


def files(revision):
    return {
        "README.md": f"---\nconfigs: {json.dumps(CARD)}\n---\n".encode(),
        "train.csv": f"prompt,answer\n{revision},007\n".encode(),
        "test.csv": b"prompt,answer\nheld,010\n",
        "config.json": b'{"model_type": "llama"}',
        "loader.py": b"raise SystemExit(4)",
    }


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, query = unquote(url.path), {key: value for key, (value,) in parse_qs(url.query).items()}
        self.server.seen.append((path, self.headers["Authorization"]))
        revision = "v2" if "v2" in self.path or COMMITS["v2"] in path else "v1"
        held, name = files(revision), query.get("FilePath") or path.rpartition("/")[2]
        if "/us/sums" not in path:
            self.answer({}, 404, **{"X-Error-Code": "RepoNotFound"})
        elif path.endswith(("/repo/tree", "/repo/files")):
            listed = [{"Path": n, "Size": len(d), "Sha256": hashlib.sha256(d).hexdigest()} for n, d in held.items()]
            self.answer({"Code": 200, "Data": {"Files": listed}})
        elif "/resolve/" in path or path.endswith("/repo"):
            headers = {"X-Repo-Commit": COMMITS[revision], "ETag": hashlib.sha1(held.get(name, b"")).hexdigest()}
            if name in held:
                self.answer(held[name], **headers)
            else:
                self.answer({}, 404, **headers, **{"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path or "/paths-info/" in path:
            self.answer([{"type": "file", "path": n, "size": len(d), "oid": "0" * 40} for n, d in held.items()])
        else:
            self.answer({"id": "us/sums", "sha": COMMITS[revision]})

    do_HEAD = do_POST = do_GET

    def answer(self, body, status=200, **headers):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        """Quiet."""


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= {"HOME": str(tmp_path), "HF_ENDPOINT": url, "MODELSCOPE_ENDPOINT": url, "HF_TOKEN": "secret"}
    environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def evaluate(expression, setup="", **extra):
        command = [sys.executable, "-c", f"{PRELUDE}\n{setup}\nprint(json.dumps({expression}))"]
        done = subprocess.run(command, env=environment | extra, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    server.seen, server.evaluate = [], evaluate
    yield server
    server.shutdown()
    server.server_close()


def test_the_hub_by_subset_split_and_revision_and_then_offline(hub):
    loads = "load('us/sums', 'v1'), load('us/sums', 'v2'), load('us/sums', 'v1', 'test')"
    *found, no_split, no_set = hub.evaluate(f"[{loads}, load('us/sums', 'v1', 'dev'), load('us/lost', 'v1')]")
    assert [rows for _, *rows in found] == [
        [["us/sums/train.csv, line 2", {"prompt": "v1", "answer": "007"}]],
        [["us/sums/train.csv, line 2", {"prompt": "v2", "answer": "007"}]],
        [["us/sums/test.csv, line 2", {"prompt": "held", "answer": "010"}]],
    ]
    assert "has no split dev. It has train, test" in no_split
    assert "can't load us/lost" in no_set
    assert {token for path, token in hub.seen if path.endswith(".csv")} == {"Bearer secret"}
    assert hub.evaluate(f"[{loads}]", HF_HUB_OFFLINE="1") == found


def test_offline_what_datasets_converted_is_read_unless_it_guessed_the_types(hub, tmp_path):
    setup = "import datasets\ndatasets.config.USE_PARQUET_EXPORT = False  # which has a host of its own"
    assert hub.evaluate("list(datasets.load_dataset('us/sums')['train']['answer'])", setup) == [7]
    assert "its files aren't cached" in hub.evaluate("load('us/sums', None)", HF_HUB_OFFLINE="1")
    (info,) = tmp_path.rglob("dataset_info.json")
    info.write_text(json.dumps(json.loads(info.read_text()) | {"builder_name": "parquet"}))
    _, (_, values) = hub.evaluate("load('us/sums', None)", HF_HUB_OFFLINE="1")
    assert values == {"prompt": "v1", "answer": 7}


def test_modelscope_data_sets_and_models(hub):
    pytest.importorskip("modelscope_hub")
    setup = "from rlhf.models.files import locate\nmodel = locate('model', 'modelscope:us/sums', 'v2')"
    loads = "load('modelscope:us/sums', 'v2'), load('modelscope:us/lost', None)"
    data, lost, config = hub.evaluate(f"[{loads}, open(model.find('config.json')).read()]", setup)
    assert [values for _, values in data[1:]] == [{"prompt": "v2", "answer": "007"}]
    assert "can't download us/lost from ModelScope" in lost
    assert json.loads(config) == {"model_type": "llama"}
    # Its answer to this would send the client on to a cloud's metadata service.
    assert not [path for path, _ in hub.seen if "internalAcceleration" in path]


def test_modelscope_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(UserError, match=r"\.\[modelscope\]"):
        DataSource("data.train", "modelscope:us/sums", None, None, "train").digest()
    with pytest.raises(UserError, match=r"\.\[modelscope\]"):
        locate("model", "modelscope:us/sums", None)
