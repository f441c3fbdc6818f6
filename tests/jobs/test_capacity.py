"""The numbers of queries and detections follow the image with the most objects."""

import pytest

from detr_plugins.jobs.capacity import raise_max_detections, raise_query_count
from detr_plugins.jobs.request import Request
from tools.toys import make_tiny_config

from ..support.models import build_model
from ..support.runs import build_runner, copy_dataset, make_run_config


def test_crowded_image_raises_query_count_and_max_detections(shapes, tmp_path):
    def add_objects(content):
        content["annotations"] += [
            {"image_id": 1, "category_id": 1, "bbox": [index % 50, index // 50, 9, 9]}
            for index in range(150)
        ]

    data = copy_dataset(shapes, tmp_path / "data", add_objects, "train")
    model = build_runner(make_run_config("detr_r50", data, tmp_path)).model
    assert len(model.transformer.queries.position) > 150
    assert model.test_cfg["max_per_img"] == 200


@pytest.mark.parametrize(
    ("raise_limit", "key"),
    [
        (raise_query_count, "model.transformer.num_queries"),
        (raise_max_detections, "model.test_cfg.max_per_img"),
    ],
)
def test_overridden_limit_is_neither_raised_nor_logged(raise_limit, key):
    request = Request.from_config(make_tiny_config("detr_r50"))
    _, notes = raise_limit(request, 150)
    assert len(notes) == 1

    request = request.with_overrides({key: 7})
    result, notes = raise_limit(request, 150)
    assert result.config.model == request.config.model
    assert notes == []


@pytest.mark.parametrize(
    ("max_objects", "expected_count", "expected_notes"),
    [(150, 300, []), (400, 600, ["Queries raised from 300 to 600, for 400 objects."])],
)
def test_omitted_query_count_is_the_transformers_default(
    max_objects, expected_count, expected_notes
):
    config = make_tiny_config("deformable_detr_r50")
    del config.model.transformer["num_queries"]
    request, notes = raise_query_count(Request.from_config(config), max_objects)
    queries = build_model(request.config).transformer.queries
    assert len(queries.embedding) == expected_count
    assert notes == expected_notes
