"""Each family on the mock GPU, which shows illegal calls, synchronizations, memory and compilation, but no values."""

import pytest

from ..support.mock_gpu import run_on_mock_gpu

pytestmark = pytest.mark.mock_gpu

PRECISIONS = {"T4": "fp16", "H100": "bf16"}
MAX_COCO_SIZE = (832, 1344)
# The batch size, the recipe's largest image size, and the GiB that it may reserve.
RECIPES = {
    "detr_r50": (2, MAX_COCO_SIZE, 2.0),
    "deformable_detr_r50": (2, MAX_COCO_SIZE, 5.0),
    "deformable_detr_r50_two_stage": (2, MAX_COCO_SIZE, 5.3),
    "anchor_detr_r50": (2, MAX_COCO_SIZE, 2.4),
    "dn_detr_r50": (2, MAX_COCO_SIZE, 2.3),
    "dino_r50": (2, MAX_COCO_SIZE, 5.4),
    "deformable_detr_dpt_tiny": (2, MAX_COCO_SIZE, 6.3),
    "dynamic_detr_r50": (2, MAX_COCO_SIZE, 7.0),
    "mask_dino_r50": (2, (1024, 1024), 8.6),
    "rtdetr_v2_r18": (8, (800, 800), 4.2),
    "dfine_s": (8, (800, 800), 4.5),
    "rf_detr_nano": (4, (544, 544), 3.0),
    "rf_detr_seg_nano": (4, (372, 372), 4.7),
}
# Between them, these have every compiled module that meets varying sizes.
COMPILED_CASES = [
    ("deformable_detr_r50", "H100"),
    ("deformable_detr_r50", "T4"),
    ("detr_r50", "H100"),
    ("anchor_detr_r50", "H100"),
    ("dn_detr_r50", "T4"),
    ("dino_r50", "H100"),
    ("dynamic_detr_r50", "T4"),
    ("deformable_detr_dpt_tiny", "H100"),
    ("rf_detr_nano", "H100"),
    ("dfine_s", "H100"),
]


@pytest.mark.parametrize("gpu", [pytest.param("T4", marks=pytest.mark.exhaustive), "H100"])
def test_each_family_replays_one_graph_without_synchronizing_and_fits_in_memory(gpu):
    calls = [
        ("measure_recipe", name, batch_size, *size)
        for name, (batch_size, size, _) in RECIPES.items()
    ]
    results = run_on_mock_gpu(gpu, calls)
    for (name, (*_, max_gib)), result in zip(RECIPES.items(), results, strict=True):
        assert result["precision"] == PRECISIONS[gpu]
        assert result["graphs"] == [2, 1], name  # Two training sizes, and one prediction.
        assert (result["graph_launches"], result["synchronizations"]) == (1, 0), name
        assert result["GiB"] < max_gib, name
        assert 1.05 * result["GiB"] < result["estimated GiB"] < 2.8 * result["GiB"], name


def test_mmdet_assigner_interface_matches_without_synchronizing():
    (result,) = run_on_mock_gpu("H100", [("count_assigner_synchronizations",)])
    assert result["synchronizations"] == 0


def test_training_job_receives_pinned_images():
    partial_training = {"model.train_cfg": {"freeze_backbone": True, "query_groups": 2}}
    cases = {"dfine_s": {}, "mask_dino_r50": {}, "rf_detr_nano": partial_training}
    calls = [("run_training_job", *case) for case in cases.items()]
    for result in run_on_mock_gpu("H100", calls):
        assert result["pinned"] == [True] * 16


def test_capture_reclaims_the_memory_that_validation_left_in_the_cache():
    (result,) = run_on_mock_gpu("H100", [("capture_after_validation",)], memory_mib=6500)
    assert result["graphs"] == 2


def test_fine_tuning_mask_dino_fits_8_gb():
    (result,) = run_on_mock_gpu(
        "T4", [("train_at_chosen_batch_size", "mask_dino_r50", 1024, 1024)], memory_mib=7600
    )
    assert result["batch_size"] == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "gpu"), COMPILED_CASES)
def test_every_size_of_the_recipe_runs_compiled(name, gpu):
    (result,) = run_on_mock_gpu(gpu, [("find_uncompiled_sizes", name)])
    assert result["compiled"]
    assert result["missed"] == []
