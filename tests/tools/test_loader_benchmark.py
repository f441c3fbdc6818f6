import pytest

from tools.benchmarks import loader
from tools.benchmarks.context import BenchmarkContext


@pytest.mark.slow
def test_loader_suite_runs_with_tiny_images(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_use_one_thread", lambda: None)
    context = BenchmarkContext(tmp_path, is_smoke_test=True)
    measurements = [*loader.time_pipelines(context), *loader.time_large_image(context, "dfine_l")]
    assert len(measurements) == 4 * len(loader.PIPELINES) + 3
    assert all(measurement.value > 0 for measurement in measurements)
