import pytest

from tools.benchmarks import inference_api
from tools.shapes import write_shapes_dataset

from ..support.dependencies import require_library


@pytest.mark.slow
def test_inference_benchmark_runs_with_a_tiny_model(trained_model, tmp_path):
    require_library("av"), require_library("supervision")
    data = write_shapes_dataset(tmp_path / "data", 1, 8, [(64, 64)])
    rows = dict(
        [
            *inference_api.measure_inference(trained_model[0], data, tmp_path, is_smoke_test=True),
            *inference_api.time_label_reading(3, tmp_path),
        ]
    )
    assert len(rows) == 24
    assert rows["The mosaic, in tiles"].once > rows["The mosaic, whole"].once
