"""Models and tokenizers by their hub names, from a mirror on loopback."""

import hashlib
import json
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from inferlab import ConfigError
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.engine.errors import SetupError
from inferlab.engine.models.files import ModelFiles

NAME, COMMIT, UNLISTED_COMMIT = "some/model", "a" * 40, "b" * 40


class Mirror(BaseHTTPRequestHandler):
    """Serves the files of `server.folder` as COMMIT, and calls `server.latest` the latest."""

    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
        about = {"id": NAME, "sha": self.server.latest, "siblings": [{"rfilename": name} for name in files]}
        pages = {f"/{NAME}/resolve/{at}/{name}": files[name] for at in ("main", COMMIT) for name in files}
        pages[f"/api/models/{NAME}/revision/main"] = json.dumps(about).encode()
        pages[f"/api/models/{NAME}/tree/{COMMIT}"] = json.dumps(listing).encode()
        page = pages.get(urlsplit(self.path).path, b"")
        self.send_response(200 if page else 404)
        if not page and self.path.startswith(f"/{NAME}/resolve/"):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(page).hexdigest())
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(page)

    do_HEAD = do_GET


@pytest.fixture
def mirror(tiny_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder, server.latest = Path(shutil.copytree(tiny_model, tmp_path / "served")), COMMIT
        url = f"http://127.0.0.1:{server.server_port}"
        file_url = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def switch_off(mirror):
    """Its port stays ours, and refuses connections."""
    mirror.shutdown()
    mirror.socket.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("latest", [COMMIT, UNLISTED_COMMIT])
def test_a_model_comes_whole_from_one_revision(mirror, latest):
    mirror.latest = latest
    files = ModelFiles(NAME)
    assert files.folder.name == COMMIT
    assert not (files.folder / "model.safetensors").exists()
    fetched = {path.name: path.read_bytes() for path in files.with_weights().iterdir()}
    assert fetched == {path.name: path.read_bytes() for path in mirror.folder.iterdir()}


@pytest.mark.parametrize("latest", [COMMIT, UNLISTED_COMMIT])
def test_the_client_gets_the_models_tokenizer(mirror, tiny_model, latest):
    mirror.latest = latest
    assert Tokenizer(NAME).encode("two words") == Tokenizer(tiny_model).encode("two words")


def test_a_tokenizer_may_stand_alone_but_is_no_model(mirror, tiny_model):
    (mirror.folder / "config.json").unlink()
    assert Tokenizer(NAME).encode("two words") == Tokenizer(tiny_model).encode("two words")
    with pytest.raises(SetupError, match=r"has no config\.json"):
        ModelFiles(NAME).with_weights()


def test_without_the_hub_a_fetched_model_opens_and_another_is_refused_at_once(mirror, monkeypatch):
    folder = ModelFiles(NAME).with_weights()
    switch_off(mirror)
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert ModelFiles(NAME).with_weights() == folder
    with pytest.raises(SetupError, match="the hub did not give it"):
        ModelFiles("another/model").with_weights()
    with pytest.raises(ConfigError, match="the hub did not give it"):
        Tokenizer("another/model").encode("two words")
    assert not pauses
