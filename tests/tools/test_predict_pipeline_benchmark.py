from ..support.dependencies import require_library
from ..support.oracle import make_test_image


def test_predict_pipeline_benchmark_times_every_stage(tmp_path):
    require_library("av")
    from tools.benchmarks.predict_pipeline import iterate_rows

    rows = dict(iterate_rows(make_test_image(), [(64, 48)], 2, 0, tmp_path))
    assert {"decode image", "resize", "draw", "save JPEG"} < rows["64×48 directory"].keys()
    assert {"resize", "draw"} < rows["64×48 video"].keys()
