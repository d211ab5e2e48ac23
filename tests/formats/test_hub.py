"""Hub names, against a server of the test's own."""

import hashlib
import json
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import onnxport
from support import ROOT, cli, environment, sweep_except

COMMIT = "a" * 40
FILES = {"config.json": b'{"model_type": "resnet"}', "pytorch_model.bin": b"a pickle", "own.py": b"code"}
REPOSITORIES = {"open": FILES | {"model.safetensors": b"weights"}, "pickled": FILES, "gated": FILES}
REPOSITORIES |= {"mirrored": REPOSITORIES["open"], "other": {"model.onnx": b"a graph"}}
NEMO = {"README.md": b"", "digits.nemo": (ROOT / "examples/digits.nemo").read_bytes()}
REPOSITORIES |= {"nemo": NEMO, "nemo-beside": NEMO | FILES | {"config.json": b"{}"}, "nemos": NEMO | {"b.nemo": b"b"}}
# huggingface_hub reads its settings on import, so this runs in a process of its own.
PROGRAM = """
import json, logging, sys
from onnxport import OnnxportError
from onnxport.formats.hub import HubFolder, resolve
logging.basicConfig(level="INFO")
def outcome(name):
    try:
        folder = HubFolder(resolve(name))
        folder.weights()
        return [folder.name, folder.revision, sorted(path.name for path in folder.path.iterdir())]
    except OnnxportError as error:
        return str(error)
print(json.dumps({name: outcome(name) for name in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.agents.add(self.headers["User-Agent"])
        _, name, *rest = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        files = REPOSITORIES.get(name)
        if files is None:
            return self.answer(*((503, "") if name == "down" else (401, "RepoNotFound")))
        if rest[1:] and rest[1] not in ("main", "v1", COMMIT):
            return self.answer(404, "" if name == "mirrored" else "RevisionNotFound")
        if rest[:1] == ["tree"]:
            listing = [{"type": "file", "path": file, "size": len(each), "oid": file} for file, each in files.items()]
            return self.answer(200, body=json.dumps(listing).encode())
        if rest[:1] != ["resolve"]:
            commit = "b" * 40 if name == "mirrored" else COMMIT
            return self.answer(200, body=json.dumps({"id": f"owner/{name}", "sha": commit}).encode())
        if name == "gated":
            return self.answer(403, "GatedRepo")
        return self.answer(200, body=files[rest[2]]) if rest[2] in files else self.answer(404, "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, error="", body=b""):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.agents = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def client_settings(home, port):
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_CACHE": home / "hub", "HF_HUB_OFFLINE": 0}
    return settings | {"HF_HOME": home, "HF_TOKEN": "", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def fetch(home, port, *names, **variables):
    env = environment(**client_settings(home, port) | variables)
    done = subprocess.run([sys.executable, "-c", PROGRAM, *names], env=env, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), done.stderr


def test_a_name_brings_only_what_is_needed_and_each_failure_has_its_cause(hub, tmp_path):
    causes = {
        "hf:owner/gated": "is gated.*terms at http://127.0.0.1",
        "hf:owner/missing": "does not exist.*private.*spelling.*log in",
        "hf:owner/open@v9": "has no revision 'v9'",
        "hf:owner/pickled": "has no model.safetensors. Pickled weights",
        "hf:owner/other": "has no config.json",
        "hf:owner/nemos": "several models: .*b.nemo.*hf download owner/nemos FILE",
        "hf:owner/down": "answers 503",
        "hf:a/b/c": "Write it as hf:OWNER/NAME",
    }
    found, progress = fetch(
        tmp_path, hub.server_port, "hf:owner/open", "hf:owner/open@v1", "hf:owner/mirrored", *causes
    )
    opened = ["hf:owner/open", COMMIT, ["config.json", "model.safetensors"]]
    assert found["hf:owner/open"] == found["hf:owner/open@v1"] == opened
    assert found["hf:owner/mirrored"][1:] == opened[1:]
    assert "Downloading model.safetensors" in progress
    for name, cause in causes.items():
        assert re.search(cause, found[name], re.DOTALL), found[name]
    assert not any("torch" in agent or "agent/" in agent for agent in hub.agents)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for offline, cause in ((0, "cannot be reached"), (1, "HF_HUB_OFFLINE is set")):
            found, _ = fetch(tmp_path, closed.getsockname()[1], "hf:owner/open", "hf:owner/new", HF_HUB_OFFLINE=offline)
            assert found["hf:owner/open"] == opened
            assert cause in found["hf:owner/new"]


@pytest.mark.parametrize(("name", "offline"), sweep_except([("nemo", [0, 1]), ("nemo-beside", [0])], ("nemo", [0, 1])))
def test_a_repository_with_a_nemo_file_is_exported_by_name(name, offline, hub, tmp_path, out):
    for each in offline:
        settings = client_settings(tmp_path, hub.server_port) | {"HF_HUB_OFFLINE": each}
        done = cli("export", f"hf:owner/{name}", "--to", "sherpa-onnx", "--no-verify", "-o", out, **settings)
        assert done.returncode == 0, done.stderr
    source = json.loads((out / "onnxport.json").read_text())["source"]
    assert (source["name"], source["revision"], list(source["files"])) == (f"hf:owner/{name}", COMMIT, ["digits.nemo"])
    assert not {"own.py", "pytorch_model.bin"} & {path.name for path in tmp_path.rglob("*")}
    assert onnxport.load(out).run(ROOT / "examples/digits.flac").text == "four two seven one"


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ("owner/name-1.5", "write: hf:owner/name-1.5"),
        ("https://huggingface.co/owner/name", "write: hf:owner/name"),
        ("models/face.onnx", "Check the path."),
    ],
)
def test_a_bare_name_suggests_the_prefix(given, hint):
    with pytest.raises(onnxport.OnnxportError) as caught:
        onnxport.inspect(given)
    assert caught.value.hint.endswith(hint)
