"""Reading untrusted, corrupt and remote checkpoints."""

import http.server
import io
import os
import threading

import pytest
import torch
from mmengine.logging import HistoryBuffer

from detr_plugins import load_detector
from detr_plugins.checkpoints import serialization
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.errors import InputError
from detr_plugins.families.mmdet_conversion import convert_mmdet_config
from detr_plugins.families.zoo import load_zoo
from tools.toys import make_tiny_config, make_tiny_mmdet_config

from ..support import golden
from ..support.checkpoints import save_weights
from ..support.models import build_model, build_tiny_model
from ..support.runs import CLASSES


class PicklePayload:
    """Calls `function` when it is unpickled."""

    def __init__(self, function, arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments


def test_checkpoint_cannot_run_code(tmp_path):
    marker_path = tmp_path / "ran"
    for payload in (
        PicklePayload(os.mkdir, (str(marker_path),)),
        PicklePayload(getattr, (HistoryBuffer, "__init__")),
    ):
        torch.save({"state_dict": {"a": torch.zeros(1)}, "extra": payload}, tmp_path / "w.pth")
        with pytest.raises(InputError, match="could run code"):
            read_checkpoint(tmp_path / "w.pth")
    metadata = serialization.serialize_metadata(make_tiny_config("detr_r50"))
    metadata["model"]["neck"] = {"type": "os.mkdir", "path": str(marker_path)}
    state_dict = build_tiny_model("detr_r50").state_dict()
    path = tmp_path / "with_config.pth"
    serialization.save_checkpoint(
        {"state_dict": state_dict, "meta": {"detr_plugins": metadata}}, path
    )
    with pytest.raises(InputError, match=r"os\.mkdir"):
        load_detector(weights=path)
    assert not marker_path.exists()


def test_mmengine_history_buffer_is_a_safe_global(tmp_path):
    message_hub = {"loss": HistoryBuffer([1.0], [1])}
    path = save_weights(build_tiny_model("detr_r50"), tmp_path / "w.pth", message_hub=message_hub)
    assert read_checkpoint(path).content["message_hub"]["loss"].mean() == 1
    assert torch.load(path)["message_hub"]["loss"].current() == 1  # As mmengine reads it.


def test_truncated_missing_and_newer_files_are_rejected(tmp_path):
    path = save_weights(build_tiny_model("detr_r50"), tmp_path / "w.pth")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="truncated"):
        read_checkpoint(path)
    with pytest.raises(InputError, match="No weights at"):
        read_checkpoint("runs/none.pth")
    meta = {"detr_plugins": {"format_version": 99}}
    torch.save({"state_dict": {"a": torch.zeros(1)}, "meta": meta}, path)
    with pytest.raises(InputError, match="format_version=99 is from a newer"):
        read_checkpoint(path)


@pytest.fixture
def http_server(tmp_path, monkeypatch):
    """A loopback server at `url` that sends its `responses` in order. An empty one is a 404."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.server.responses.pop(0)
            self.send_response(200 if body else 404)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.responses = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def to_bytes(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def test_url_is_downloaded(http_server):
    http_server.responses = [to_bytes({"model": {"module.a": torch.ones(2)}})]
    assert read_checkpoint(f"{http_server.url}/w.pth").state_dict["a"].tolist() == [1, 1]


def test_truncated_download_is_retried_and_then_cached(http_server, trained_model):
    file_bytes = trained_model[0].read_bytes()
    http_server.responses = [file_bytes[:5000], file_bytes]
    for _ in range(2):
        assert read_checkpoint(f"{http_server.url}/w.pth").class_names == list(CLASSES)


@pytest.mark.parametrize("layout", ["official", "mmdet"])
def test_coco_alias_loads_the_first_available_published_source(layout, http_server, monkeypatch):
    if layout == "official":
        name = "detr_r50"
        config = name
        state_dict = {key: tensor.half() for key, tensor in golden.make_weights(name).items()}
        classifier_key = "class_embed.weight"
        content = {"model": state_dict}
    else:
        name = "dino_r50"
        mmdet_model = build_model(make_tiny_mmdet_config("dino"))
        mmdet_model.init_weights()
        config, _ = convert_mmdet_config(make_tiny_mmdet_config("dino"))
        state_dict = mmdet_model.state_dict()
        classifier_key = "bbox_head.cls_branches.0.weight"
        content = {"state_dict": state_dict}
        # The tiny model's shapes match no built-in config.
        monkeypatch.setattr("detr_plugins.families.zoo._compute_parameter_shapes", lambda _: {})
    http_server.responses = [b"", to_bytes(content)]
    sources = [f"{http_server.url}/missing.pth", f"{http_server.url}/w.pth"]
    monkeypatch.setitem(load_zoo(), name, load_zoo()[name]._replace(sources=sources))
    detector = load_detector(config, "coco", "cpu")
    assert detector.bbox_head.classifiers[0].weight.equal(state_dict[classifier_key].float())
