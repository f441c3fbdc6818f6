"""Hugging Face names, resolved against a mock hub on the loopback interface."""

import hashlib
import http.server
import threading

import pytest
from huggingface_hub import constants

from detr_plugins.checkpoints.download import resolve_weights_path
from detr_plugins.errors import InputError

MODEL_NAME = "owner/model"
FILES = {"config.json": b"{}", "model.safetensors": b"tensors"}


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = FILES.get(self.path.rpartition("/")[2]) if self.server.is_available else None
        if content is not None:
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        elif self.server.is_available:
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_response(403)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *arguments):
        """Keep requests out of stderr."""


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.is_available = True
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    overrides = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in overrides.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_weights_are_downloaded_and_cached_with_a_very_large_timeout(
    variable, hub_server, monkeypatch
):
    monkeypatch.setattr(constants, variable, 1_500_000_000)
    path = resolve_weights_path(MODEL_NAME)
    assert path.read_bytes() == FILES["model.safetensors"]
    assert resolve_weights_path(MODEL_NAME) == path

    hub_server.is_available = False
    assert resolve_weights_path(MODEL_NAME) == path
    with pytest.raises(InputError, match="Hugging Face did not supply it"):
        resolve_weights_path("owner/uncached")
