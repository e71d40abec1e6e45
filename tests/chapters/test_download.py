"""Models from the Hub, against a stub of it on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.harness import CHAPTERS, ROOT, SINGLE, assert_same_run, only_if_all, run_chapter

EXPECTED_FILES = ["config.json", "model-1.safetensors", "model-2.safetensors", "tokenizer.json"]
FILES = [
    *EXPECTED_FILES,
    "pytorch_model.bin",
    "original/params.json",
    "original/consolidated.00.pth",
]
COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path = self.path.partition("?")[0]
        server.requests.append(path)
        commit = (re.findall(r"[0-9a-f]{40}", path) or [list(server.commits)[-1]])[0]
        files = server.commits[commit]
        name = path.partition(f"/resolve/{commit}/")[2]
        body, status, headers = files.get(name, b""), 200, {}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": f, "size": len(c), "oid": hash_content(c)}
                for f, c in files.items()
            ]
            body = json.dumps(tree).encode()
        elif not name:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": "a/b", "sha": commit, "siblings": siblings}).encode()
        elif "/gated/" in path:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif self.command == "GET" and name in server.failing_files:
            status = 400
        elif self.command == "GET":
            server.sent_files.append(name)
        self.send_response(status)
        headers |= {
            "Content-Length": len(body),
            "X-Repo-Commit": commit,
            "ETag": hash_content(body),
        }
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def hash_content(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent_files, server.failing_files, server.requests = [], [], []
        server.commits = {COMMIT: {name: name.encode() for name in FILES}}  # the last one is main
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def create_environment(hub, home):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
    return env | {"HF_HOME": str(home), "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run_download(hub, model, home):
    command = [sys.executable, ROOT / "07-llama-405b/download.py", model]
    env = os.environ | create_environment(hub, home)
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.cold
@only_if_all
def test_run_keeps_its_commit_and_makes_no_request_for_a_cached_model(
    hub, chapter_01, toy_model, tmp_path, out
):
    def publish_commit(commit, directory):
        hub.commits[commit] = {file.name: file.read_bytes() for file in directory.iterdir()}

    def train_with_cache(layout, home, **settings):
        env = create_environment(hub, tmp_path / home)
        return run_chapter(layout, out, model="a/b", cold=True, env=env, **settings)

    publish_commit(COMMIT, toy_model())
    train_with_cache(SINGLE, "first", stop_at_step=2)
    publish_commit("b" * 40, toy_model(rms_norm_eps=1.0))
    hub.sent_files.clear()
    train_with_cache(
        CHAPTERS[3], "second", stop_at_step=4
    )  # as on another node, with an empty cache
    assert sorted(hub.sent_files) == sorted(hub.commits[COMMIT])
    hub.requests.clear()
    assert_same_run(
        train_with_cache(SINGLE, "second").metrics, chapter_01(model=toy_model()).metrics
    )
    assert hub.requests == []


def test_download_fetches_each_needed_file_once_despite_a_failure(hub, tmp_path):
    hub.failing_files = ["model-2.safetensors"]
    first_result = run_download(hub, "a/b", tmp_path)
    assert first_result.returncode == 1 and "run this again" in first_result.stderr
    hub.failing_files = []
    assert run_download(hub, "a/b", tmp_path).returncode == 0
    assert sorted(hub.sent_files) == EXPECTED_FILES
    assert (
        sorted(file.name for file in tmp_path.glob(f"hub/*/snapshots/{COMMIT}/*")) == EXPECTED_FILES
    )


def test_download_of_a_gated_model_says_how_to_get_access(hub, tmp_path):
    result = run_download(hub, "gated/b", tmp_path)
    assert (
        result.returncode == 1 and "is gated" in result.stderr and "Traceback" not in result.stderr
    )
