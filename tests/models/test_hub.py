"""Downloads from a stand-in hub on this machine. The client reads its settings at import, so it runs in a child."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from tiny import write_model
from tiny_media import write_dinov2, write_whisper

import opwright as ow
from opwright.errors import ArgumentTypeError, ModelError
from opwright.models.formats.hub import locate, locate_projector

COMMIT = "a" * 40
INDEX = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
SHARDED = {"config.json": b"{}", "model.safetensors.index.json": INDEX}
SHARDED |= dict.fromkeys(["1.safetensors", "2.safetensors", "tokenizer.json", "extra.json"], b"x")
QUANTS = ["config.json", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]
QUANTS += ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
#: A branch other than main follows an "@".
REPOS = {
    "sharded": SHARDED | {"pytorch_model.bin": b"x", "onnx/model.onnx": b"x"},
    "ggufs": dict.fromkeys(["a.gguf", "b-00001-of-00002.gguf", "b-00002-of-00002.gguf"], b"x"),
    "quants": dict.fromkeys(QUANTS, b"x"),
    "quants@v1": {"m-Q4_K_M.gguf": b"older"},
    "sharded@refs/pr/1": SHARDED | {"extra.json": b"proposed"},
    "pickled": {"config.json": b"{}", "pytorch_model.bin": b"x"},
    "lora": dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", "extra.json", "optimizer.pt"], b"x"),
    "gated": SHARDED,
    "exports": dict.fromkeys(["a.onnx", "a.onnx_data", "b.onnx"], b"x"),
}
CLIENT = """
import sys, warnings
warnings.showwarning = lambda message, *_: print(message)
from opwright.errors import ModelError
from opwright.models.formats.hub import locate
for name in sys.argv[1:]:
    try:
        print(locate(name, ["tokenizer.json"], ["extra.json", "absent.json"]))
    except ModelError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        steps = self.path.partition("?")[0].removeprefix("/api/models")[1:].split("/")
        _, repo, action, revision, *file = map(unquote, steps + [""] * (4 - len(steps)))
        branches = [name.partition("@")[2] or "main" for name in REPOS if name.partition("@")[0] == repo]
        commits = dict(zip(branches, [COMMIT, "b" * 40]))
        branch = next((name for name in branches if (revision or "main") in (name, commits[name])), None)
        files = REPOS.get(f"{repo}@{branch}".removesuffix("@main"))
        if repo == "unreachable" or self.server.is_down:
            return
        if not branches:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif branch is None:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "refs":
            refs = [{"name": name, "ref": name, "targetCommit": commits[name]} for name in branches]
            self.answer(200, {}, json.dumps({"branches": refs, "tags": [], "converts": []}).encode())
        elif self.path.startswith("/api/"):
            listing = {
                "id": f"test/{repo}",
                "sha": commits[branch],
                "siblings": [{"rfilename": name} for name in files],
            }
            self.answer(200, {}, json.dumps(listing).encode())
        elif repo == "gated":
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        else:
            tag = hashlib.sha256(self.path.encode()).hexdigest()
            self.answer(200, {"X-Repo-Commit": commits[branch], "ETag": tag}, files["/".join(file)])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()
    }
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"

    def fetch(*names, client=CLIENT, is_down=False, **settings):
        """Each name's path or error, and the requests that they took."""
        server.requests = []
        server.is_down = is_down
        command = [sys.executable, "-c", client, *names]
        output = subprocess.check_output(command, env=environment | settings, text=True)
        return output.splitlines(), server.requests

    yield fetch
    server.shutdown()
    server.server_close()


def downloads(requests):
    return {path.rpartition("/")[2] for method, path in requests if method == "GET" and "/resolve/" in path}


def test_fetches_only_what_is_needed_and_only_once(hub):
    names = ["test/sharded", "test/ggufs:b-00002-of-00002.gguf"]
    paths, requests = hub(*names)
    assert downloads(requests) == {*SHARDED, "b-00001-of-00002.gguf", "b-00002-of-00002.gguf"}
    assert set(os.listdir(paths[0])) == set(SHARDED)
    assert paths[1].endswith("b-00001-of-00002.gguf")
    assert hub(*names) == (paths, [])
    os.unlink(os.path.realpath(os.path.join(paths[0], "2.safetensors")))
    again, requests = hub(*names)
    assert (again, downloads(requests)) == (paths, {"2.safetensors"})


def test_an_adapter_is_fetched_once(hub):
    client = CLIENT.replace("import locate", "import locate_adapter as locate").replace('["tokenizer.json"], ', "")
    paths, requests = hub("test/lora", "test/ggufs:a.gguf", client=client)
    assert downloads(requests) == {"adapter_config.json", "adapter_model.safetensors", "extra.json", "a.gguf"}
    assert hub("test/lora", "test/ggufs:a.gguf", client=client) == (paths, [])
    assert "is no adapter" in hub("test/sharded", client=client)[0][0]
    assert "is a LoRA adapter" in hub("test/lora")[0][0]


def test_an_onnx_file_comes_with_its_external_data(hub):
    client = CLIENT.replace("import locate", "import locate_onnx").replace(
        'locate(name, ["tokenizer.json"], ["extra.json", "absent.json"])', "locate_onnx(name)"
    )
    (path, unnamed, outside), requests = hub(
        "test/exports:a.onnx", "test/exports", "test/exports:../a.onnx", client=client
    )
    assert path.endswith("a.onnx") and downloads(requests) == {"a.onnx", "a.onnx_data"}
    assert "after a colon: a.onnx, b.onnx" in unnamed and "in that repository" in outside
    assert hub("test/exports:a.onnx", client=client) == ([path], [])


def half_fill(home, repo, names):
    """Cache these files alone, as another tool would."""
    root = home / "hub" / f"models--test--{repo}"
    (snapshot := root / "snapshots" / COMMIT).mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    for name in names:
        (snapshot / name).write_bytes(REPOS[repo][name])
    return str(snapshot)


def test_a_half_filled_cache_is_completed_when_the_hub_can_be_asked(hub, tmp_path):
    snapshot = half_fill(tmp_path, "sharded", set(SHARDED) - {"extra.json"})
    assert hub("test/sharded", HF_HUB_OFFLINE="1") == ([snapshot], [])
    (warning, path), _ = hub("test/sharded", is_down=True)
    assert "loading without extra.json, absent.json" in warning and path == snapshot
    paths, requests = hub("test/sharded")
    assert (paths, downloads(requests)) == ([snapshot], {"extra.json"})
    assert all(COMMIT in path for _, path in requests if "/test/" in path)  # not "main", which may have moved on
    assert hub("test/sharded") == ([snapshot], [])


LOADER = """
import sys, opwright as ow
for name in sys.argv[1:]:
    model = ow.models.load(name, "cpu")
    print(type(model).__name__)
"""


def test_every_kind_of_model_fetches_its_settings_into_a_half_filled_cache(hub, tmp_path, monkeypatch):
    writers = {"language": write_model, "vision": write_dinov2, "speech": write_whisper}
    left_out = set()
    for repo, write in writers.items():
        (source := tmp_path / repo).mkdir()
        write(source)
        if repo == "speech":  # it only decodes ids, so it has no use for this
            (source / "tokenizer_config.json").unlink()
        monkeypatch.setitem(REPOS, repo, {file.name: file.read_bytes() for file in source.iterdir()})
        cached = REPOS[repo].keys() & {"config.json", "model.safetensors", "tokenizer.json"}
        half_fill(tmp_path, repo, cached)
        left_out |= {(repo, name) for name in REPOS[repo].keys() - cached}
    names = [f"test/{repo}" for repo in writers]
    kinds, _ = hub(*names, client=LOADER)
    assert kinds == ["LanguageModel", "VisionModel", "SpeechModel"]
    assert {("language", "tokenizer_config.json"), ("speech", "generation_config.json")} <= left_out
    for repo, name in left_out:
        assert (tmp_path / "hub" / f"models--test--{repo}" / "snapshots" / COMMIT / name).exists(), (repo, name)
    assert hub(*names, client=LOADER) == (kinds, [])


def test_a_quantisation_means_the_same_file_whatever_is_cached(hub):
    (first,), _ = hub("test/quants:ud-q4_k_m")
    (refusal,), _ = hub("test/quants:Q4_K_M", HF_HUB_OFFLINE="1")
    assert refusal.endswith("forbids a download; the cache has m-UD-Q4_K_M.gguf")
    names = ["test/quants:UD-Q4_K_M", "test/quants:q4_k_m", "test/quants", "hf.co/test/quants:Q8_0"]
    paths, requests = hub(*names)
    assert paths[0] == first and paths[1] == paths[2] != first
    assert downloads(requests) == {"m-Q4_K_M.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"}
    assert hub(*names) == (paths, [])


def test_a_quantisation_that_another_tool_cached(hub, tmp_path):
    path = os.path.join(half_fill(tmp_path, "quants", ["m-UD-Q4_K_M.gguf"]), "m-UD-Q4_K_M.gguf")
    assert hub("test/quants:Q4_K_M", "test/quants", HF_HUB_OFFLINE="1") == ([path, path], [])
    (warning, found), _ = hub("test/quants:Q4_K_M", is_down=True)
    assert "loading m-UD-Q4_K_M.gguf from the cache" in warning and found == path
    assert downloads(hub("test/quants:Q4_K_M")[1]) == {"m-Q4_K_M.gguf"}


def test_revisions_are_kept_apart(hub):
    names = ["test/quants", "test/quants@v1", f"test/quants:Q4_K_M@{'b' * 40}", "test/sharded@refs/pr/1"]
    paths, _ = hub(*names)
    assert [Path(path).read_bytes() for path in paths[:3]] == [b"x", b"older", b"older"]
    assert Path(paths[3], "extra.json").read_bytes() == b"proposed"
    assert hub(*names) == (paths, [])


def test_a_projector_is_fetched_only_on_request(hub):
    client = CLIENT.replace("import locate", "import locate_projector").replace(
        'locate(name, ["tokenizer.json"], ["extra.json", "absent.json"])', "locate_projector(name)"
    )
    paths, requests = hub("test/quants", client=client)
    assert paths[0].endswith("mmproj-F16.gguf") and downloads(requests) == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}
    assert hub("test/quants", client=client) == (paths, [])


def test_a_repository_of_gguf_files_loads_whatever_its_config_says(hub, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    write_model(source)
    ow.models.convert(source, tmp_path / "m.gguf", device="cpu")
    files = {"m-Q8_0.gguf": (tmp_path / "m.gguf").read_bytes(), "config.json": b'{"model_type": "novel"}'}
    monkeypatch.setitem(REPOS, "only", files)
    kinds, requests = hub("test/only", client=LOADER)
    assert (kinds, downloads(requests)) == (["LanguageModel"], {"m-Q8_0.gguf"})
    assert hub("test/only", client=LOADER) == (kinds, [])


def test_a_cached_model_loads_though_a_download_is_refused(hub, tmp_path):
    snapshot = half_fill(tmp_path, "gated", set(SHARDED) - {"extra.json"})
    (warning, path), _ = hub("test/gated")
    assert "loading without extra.json, as fetching failed: the hub answered 403" in warning and path == snapshot


def test_a_cache_with_the_usual_files_loads_quietly_while_the_hub_is_down(hub, tmp_path, monkeypatch):
    for repo, write in {"language": write_model, "speech": write_whisper}.items():
        (source := tmp_path / repo).mkdir()
        (source / "generation_config.json").write_text("{}")
        write(source)
        monkeypatch.setitem(REPOS, repo, {file.name: file.read_bytes() for file in source.iterdir()})
        half_fill(tmp_path, repo, REPOS[repo].keys() - {"preprocessor_config.json"})
    lines, _ = hub("test/language", "test/speech", client=LOADER, is_down=True, PYTHONWARNINGS="error::UserWarning")
    assert lines == ["LanguageModel", "SpeechModel"]


def test_each_failure_is_one_line_that_names_its_cause(hub):
    causes = {
        "test/absent": "nor on the hub",
        "test/gated": "is gated",
        "test/pickled": "pickled weights",
        "test/ggufs": "several models; name one after a colon: a.gguf, b-00001-of-00002.gguf",
        "test/quants:F16": "no 'F16' model; name one after a colon: Q4_K_M, Q8_0, UD-Q4_K_M",
        "test/quants@v2": "no revision 'v2'; its branches and tags: main, v1",
        "test/sharded:Q4_K_M": "has no GGUF model",
        "test/ggufs:c.gguf": "no file 'c.gguf'",
        "test/ggufs:notes.txt": "no 'notes.txt' model",
        "test/unreachable": "downloading failed",
    }
    for line, cause in zip(hub(*causes)[0], causes.values(), strict=True):
        assert cause in line
    (line,), requests = hub("test/sharded", HF_HUB_OFFLINE="1")
    assert "HF_HUB_OFFLINE" in line
    assert not requests


def test_local_names(tmp_path):
    (tmp_path / "a.gguf").touch()
    assert locate_projector(tmp_path) is None
    (tmp_path / "mmproj-a.gguf").touch()
    assert locate_projector(tmp_path) == tmp_path / "mmproj-a.gguf"
    assert locate(tmp_path) == locate(str(tmp_path / "a.gguf")) == tmp_path / "a.gguf"
    (tmp_path / "b.gguf").touch()
    with pytest.raises(ModelError, match="several models"):
        locate(tmp_path)
    for name in ("", "models/missing.gguf", str(tmp_path / "missing"), "a\0b"):
        with pytest.raises(ModelError, match="does not exist"):
            locate(name)
    with pytest.raises(ArgumentTypeError):
        locate(None)


def test_local_models_do_not_import_the_hub_client():
    code = "import sys, opwright.models.llm.checkpoint; print({'huggingface_hub', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
