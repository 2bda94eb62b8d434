"""A server on loopback that plays the Hub, and runs of the real command line that know no other."""

import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

# The Hub's clients read their variables on import, so runs are forked from a process that was started with them.
_FORKER = """
import json, multiprocessing, os, pathlib, sys, time, types

def stay_on_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect") and not any(x in repr(arguments) for x in ("127.0.0.", "'/")):
        print("Reached for", arguments, file=sys.stderr)
        os._exit(3)

sys.addaudithook(stay_on_loopback)
import datasets, huggingface_hub.utils._http as http, support.preload
from support.processes import _run

http.time = types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})  # between its retries
for line in sys.stdin:
    arguments, folder, before = json.loads(line)
    (log := pathlib.Path(folder, "stderr")).write_text("")
    run = multiprocessing.get_context("fork").Process(target=_run, args=(arguments, folder, log, before, {}))
    run.start()
    run.join(300)
    run.kill()
    print(json.dumps([run.exitcode, log.read_text()]), flush=True)
"""
_API = re.compile(r"/api/(?:models|datasets)/(us/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/(us/[^/]+)/(resolve)/([^/]+)/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if (status := hub.fault(path)) == "hang up":
            return None
        if status:
            return self.answer({}, status)
        if (reply := hub.write(self.command, path, body)) is not None:
            return self.answer(reply)
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        name, verb, revision, inner = found.groups() if found else [None] * 4
        if name not in hub.commits:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        sha = [*hub.commits[name]][-1] if revision in (None, "main") else revision
        if (files := hub.commits[name].get(sha)) is None:
            return self.answer({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "resolve" and inner in files:
            return self.answer(files[inner], 200, {"X-Repo-Commit": sha, "ETag": _sha(files[inner])})
        if inner and not any(file.startswith(f"{inner}/") for file in files):
            return self.answer({}, 404, {"X-Repo-Commit": sha, "X-Error-Code": "EntryNotFound"})
        if verb in ("tree", "paths-info"):
            listed = {file: data for file, data in files.items() if file.startswith(inner)}
            return self.answer([{"type": "file", "path": f, "size": len(d), "oid": _sha(d)} for f, d in listed.items()])
        return self.answer({"id": name, "sha": sha, "siblings": [{"rfilename": file} for file in files]})

    do_HEAD = do_POST = do_PUT = do_GET

    def answer(self, body, status=200, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        """Quiet."""


def _sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """`fault` gives the status with which a path fails, or "hang up", or None."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        self.cache = home / "huggingface"
        self.reset()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_HOME": str(self.cache), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment["HF_HUB_DISABLE_XET"] = "1"  # large files go by Git LFS's protocol, which is easy to play
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._forker = subprocess.Popen([sys.executable, "-c", _FORKER], env=environment, text=True, **pipes)

    def reset(self):
        self.commits, self.requests, self.fault = {}, [], lambda _: None
        self.created, self._large_files = [], {}
        shutil.rmtree(self.cache, ignore_errors=True)

    def push(self, name, folder):
        """Makes the folder's files the newest commit, and returns that."""
        files = {str(f.relative_to(folder)): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}
        return self._commit(name, files)

    def _commit(self, name, files):
        self.commits.setdefault(name, {})[sha := _sha(repr(files).encode())] = files
        return sha

    def files(self, name):
        return [*self.commits[name].values()][-1]

    def write(self, command, path, body):
        """Answers a request that belongs to an upload, and returns None for any other."""
        url = f"http://127.0.0.1:{self.server_port}"
        if path == "/api/repos/create":
            self.created.append(asked := json.loads(body))
            if (name := f"us/{asked['name']}") not in self.commits:
                self._commit(name, {})
            return {"url": f"{url}/{name}"}
        if path in ("/api/validate-yaml", "/api/whoami-v2") or "/auth-check" in path:
            return {}
        if "/preupload/" in path:
            modes = {file["path"]: "lfs" if file["size"] > 20_000 else "regular" for file in json.loads(body)["files"]}
            return {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return {"objects": [o | {"actions": {"upload": {"href": f"{url}/{o['oid']}"}}} for o in objects]}
        if command == "PUT":
            self._large_files[path[1:]] = body
            return {}
        if found := re.fullmatch("/api/models/(us/[^/]+)/commit/main", path):
            files = dict(self.files(found[1]))
            for kind, value in (json.loads(line).values() for line in body.splitlines()[1:]):
                if kind == "deletedFile":
                    del files[value["path"]]
                else:
                    is_large = kind == "lfsFile"
                    files[value["path"]] = (
                        self._large_files[value["oid"]] if is_large else base64.b64decode(value["content"])
                    )
            sha = self._commit(found[1], files)
            return {"commitUrl": f"{url}/{found[1]}/commit/{sha}", "commitOid": sha}
        return None

    def run(self, arguments, folder, before=""):
        """Returns the exit status. `err` and `requests` are then this run's."""
        self.requests = []
        print(json.dumps([arguments, str(folder), before]), file=self._forker.stdin, flush=True)
        status, self.err = json.loads(self._forker.stdout.readline())
        return status

    def stop(self):
        self._forker.communicate()
        self.shutdown()
        self.server_close()
