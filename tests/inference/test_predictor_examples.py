"""The tracking and serving examples of docs/programs.md."""

import json
import re
import runpy
import threading
import urllib.error
import urllib.request

import numpy as np

from ..support.dependencies import require_library
from ..support.oracle import make_oracle_predictor, make_test_image
from ..support.runs import ROOT
from ..support.videos import encode_lossless_video
from .images import encode_png

NO_PROXY = urllib.request.ProxyHandler({})


def find_code_block(substring):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/programs.md").read_text(), re.S)
    return next(block for block in blocks if substring in block)


def test_tracking_example_prints_the_id_of_the_object_in_the_zone(monkeypatch, tmp_path, capsys):
    for library in ("av", "supervision", "trackers"):
        require_library(library)
    frames = np.zeros((30, 48, 64, 3), np.uint8)
    for index, frame in enumerate(frames):
        frame[4:20, index : index + 16, 0] = 250  # moving
        frame[26:42, :16, 1] = 250  # stationary
    encode_lossless_video(tmp_path / "road.mkv", frames)
    monkeypatch.chdir(tmp_path)
    vertices = np.array([[32, 0], [64, 0], [64, 48], [32, 48]])
    code = find_code_block("PolygonZone").replace(".mp4", ".mkv")
    exec(code, {"predictor": make_oracle_predictor(monkeypatch), "vertices": vertices})
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 30
    assert set(lines[:22]) == {"[]"}
    assert len(set(lines[-4:])) == 1
    assert re.fullmatch(r"\[\d\]", lines[-1])


def test_server_example_returns_records_and_rejects_invalid_requests(monkeypatch):
    make_server = runpy.run_path(str(ROOT / "docs/examples/serve.py"))["make_server"]
    predictor = make_oracle_predictor(monkeypatch)
    client = urllib.request.build_opener(NO_PROXY)
    with make_server(predictor, port=0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def post_request(body, **headers):
            url = f"http://127.0.0.1:{server.server_port}/"
            try:
                with client.open(urllib.request.Request(url, body, headers)) as response:
                    return response.status, json.load(response)
            except urllib.error.HTTPError as error:
                return error.code, json.load(error)

        try:
            expected_records = predictor(make_test_image()).records()
            assert post_request(encode_png(make_test_image())) == (200, expected_records)
            status, response = post_request(b"no image")
            assert status == 400
            assert "Cannot read the image" in response["error"]
            status, _ = post_request(b"", **{"Content-Length": str(2**40)})
            assert status == 413
        finally:
            server.shutdown()
