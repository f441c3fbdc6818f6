"""Every registered family gives the same results from every entry point, from validation to ONNX."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from pycocotools import mask as coco_mask

from detr_plugins import Predictor, evaluate, export_onnx, load_detector
from detr_plugins.checkpoints import serialization
from detr_plugins.configuration.accessors import get_preprocessing
from detr_plugins.configuration.configs import load_config, set_num_classes
from detr_plugins.configuration.image_sizes import set_preprocessing
from detr_plugins.evaluation.scoring import load_ground_truth
from detr_plugins.families import FAMILIES, detect_family, rf_detr
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.measurement import measure_entry
from detr_plugins.necks.hybrid_encoder import HybridEncoder
from detr_plugins.ops.resize import resize_on_device
from detr_plugins.runtimes.export_check import make_example_batch
from detr_plugins.structures.detections import OutputOptions
from detr_plugins.structures.rle import as_json_rle
from detr_plugins.transformers.queries import TopKTokens
from tools.shapes import write_shapes_dataset

from ..support.dependencies import require_library
from ..support.exports import (
    assert_close_in_bf16,
    assert_padded_batch_equals_pytorch,
    assert_portable,
    reuse_dynamic_trace,
    run_onnx_example,
)
from ..support.resizing import use_pillow_resize
from ..support.runs import (
    CLASSES,
    build_job,
    copy_dataset,
    make_run_config,
    read_logged_values,
    save_untrained_checkpoint,
)

HEIGHT, WIDTH = 80, 120
IMAGE_NAME = "val/00001.png"
# This model's scores are not multiplied by its mask probabilities.
RF_DETR_SEG = replace(rf_detr.FAMILY, example_config="rf_detr_seg_nano")
LOG_KEYS = {"AP": "coco/bbox_mAP", "mask_AP": "coco/segm_mAP"}  # by the key in `evaluate`
# For inputs that differ by one level, because torch resized one and Pillow the other.
RESIZE_SCORE_ATOL = 0.005
TOP_K_RESIZE_SCORE_ATOL = 0.04  # An untrained model's proposals nearly tie, so others are selected.
# The other families, and every new one, run by default.
EXHAUSTIVE_CONFIGS = {
    *("anchor_detr_r50", "dab_detr_r50", "dn_detr_r50", "dino_r50", "dynamic_detr_r50"),
    *("rtdetr_v2_r50", "rf_detr_nano", "deformable_detr_r50", "mask_dino_r50"),
}


@pytest.fixture(scope="module")
def landscape_data(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("landscape"), 2, 2, [(HEIGHT, WIDTH)])


def make_family_case(family):
    name = family.example_config
    marks = [pytest.mark.exhaustive] if name in EXHAUSTIVE_CONFIGS else []
    return pytest.param(family, id=name, marks=marks)


def make_family_config(family, data_directory, work_dir, weights):
    """Return a config with the family's test-time resize type, at a scale of 96 pixels."""
    name = family.example_config
    config = make_run_config(
        name, data_directory, work_dir, load_from=str(weights), precision="fp32"
    )
    transforms = get_preprocessing(load_config(name))
    set_preprocessing(config, [{**transform, "scale": (96, 96)} for transform in transforms])
    config.val_dataloader.dataset.pipeline = config.test_dataloader.dataset.pipeline
    return config


@torch.no_grad()
def calibrate_batch_norms(weights):
    """Give a hybrid encoder and its backbone the running statistics of an image batch.

    With their initial statistics the logits barely depend on the image, and proposals tie.
    """
    detector = load_detector(weights=weights, device="cpu")
    if not isinstance(detector.neck, HybridEncoder):
        return
    for module in detector.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    images = make_example_batch([(96, 96)] * 8, (96, 96))[0] / 255
    detector.extract_feat(images)
    serialization.save_checkpoint(
        torch.load(weights) | {"state_dict": detector.state_dict()}, weights
    )


def label_with_predictions(weights, data_directory, output_directory):
    """Copy the data with every third detection as its labels, so that AP is neither 0 nor 1."""
    predictor = Predictor(weights, threshold=0, precision="fp32")

    def replace_annotations(document):
        records = []
        for image in document["images"]:
            result = predictor(data_directory / "val" / image["file_name"])
            for index in range(1, 12, 3):
                x1, y1, x2, y2 = result.boxes[index].clip(0, [WIDTH, HEIGHT] * 2).tolist()
                record = {"image_id": image["id"], "category_id": int(result.labels[index]) + 1}
                record |= {"id": len(records) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
                if result.run_lengths is not None:
                    record["segmentation"] = as_json_rle(result.run_lengths[index])
                records.append(record)
        document["annotations"] = records

    return copy_dataset(data_directory, output_directory, replace_annotations)


def assert_same_detections(names, scores, boxes, expected, score_atol=2e-6, box_atol=2e-3):
    """Match each expected detection to any actual one, because near-equal scores may be reordered."""
    np.testing.assert_allclose(scores, expected.scores, atol=score_atol, rtol=0)
    boxes_match = abs(expected.boxes[:, None] - np.asarray(boxes)).max(2) <= box_atol
    scores_match = abs(expected.scores[:, None] - np.asarray(scores)) <= score_atol
    names_match = np.array(expected.names)[:, None] == names
    assert (boxes_match & scores_match & names_match).any(1).all()


def assert_resizes_are_close(predictor, pillow_predictor, image_path):
    """Compare the CPU's and the GPU's resize with Pillow's, in their pixels and their scores."""
    bgr = predictor.read_bgr(image_path)
    expected = pillow_predictor.preprocess(bgr)
    device_pixels = resize_on_device(torch.from_numpy(bgr), expected.input_size, antialias=True)
    images = [expected, predictor.preprocess(bgr), expected._replace(pixels=device_pixels.numpy())]
    best_scores = []
    for image in images:
        errors = abs(image.pixels - expected.pixels.astype(int))
        assert errors.max() <= 2  # The uint8 filter's two passes can each round a tie differently.
        assert (errors > 1).mean() < 1e-3
        (detections,) = predictor.engine([image], OutputOptions(use_rle=True))
        best_scores.append(detections.scores[:5])
    has_top_k = any(isinstance(module, TopKTokens) for module in predictor.detector.modules())
    atol = TOP_K_RESIZE_SCORE_ATOL if has_top_k else RESIZE_SCORE_ATOL
    np.testing.assert_allclose(best_scores, [best_scores[0]] * 3, atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("family", list(map(make_family_case, [*FAMILIES, RF_DETR_SEG])))
def test_every_entry_point_gives_the_same_results(
    family, landscape_data, tmp_path, run_command, capsys, monkeypatch
):
    initial_weights = save_untrained_checkpoint(family.example_config, tmp_path)
    calibrate_batch_norms(initial_weights)
    first_config = make_family_config(family, landscape_data, tmp_path / "first", initial_weights)
    build_job(first_config).train()
    data = label_with_predictions(tmp_path / "first/epoch_1.pth", landscape_data, tmp_path / "data")
    # The same seed trains the same model again.
    build_job(make_family_config(family, data, tmp_path / "run", initial_weights)).train()
    weights = tmp_path / "run/best.pth"
    validation_metrics = {
        name: value
        for name, log_key in LOG_KEYS.items()
        for value in read_logged_values(tmp_path / "run", log_key)
    }
    assert all(0.05 < value < 1 for value in validation_metrics.values())

    def assert_matches_validation(metrics, expected_metrics=validation_metrics):
        assert list(metrics["AP_by_class"]) == list(CLASSES)
        actual_metrics = {name: metrics[name] for name in LOG_KEYS if name in metrics}
        assert actual_metrics == pytest.approx(expected_metrics)

    config = make_family_config(family, data, tmp_path / "test", weights)
    test_log = build_job(config).test()
    test_metrics = {name: test_log[LOG_KEYS[name]] for name in validation_metrics}
    assert test_metrics == pytest.approx(validation_metrics)
    assert_matches_validation(evaluate(weights, data))
    options = ["--weights", weights, "--out", tmp_path, "--threshold", 0, "--no-pictures"]
    run_command("predict", data / "val", *options)
    predictions_path = tmp_path / "predictions.json"
    annotations = load_ground_truth(data, "val", strict=True)
    output = run_command("evaluate", "--data", data, "--predictions", predictions_path, "--json")
    assert_matches_validation(json.loads(output))
    for entry in (Entry("", str(weights)), Entry("", predictions=str(predictions_path))):
        assert_matches_validation(measure_entry(entry, annotations, "fp32"))

    image_path = data / IMAGE_NAME
    default_predictor = Predictor(weights, threshold=0)
    # MMDetection's API and exported files resize with Pillow. On equal pixels, all routes are equal.
    use_pillow_resize(monkeypatch)
    predictor = Predictor(weights, threshold=0)
    expected = predictor(image_path)
    assert_resizes_are_close(default_predictor, predictor, image_path)
    pillow_metrics = evaluate(weights, data)
    pillow_metrics = {name: pillow_metrics[name] for name in validation_metrics}
    assert detect_family(predictor.detector.state_dict()).signature_keys == family.signature_keys
    set_num_classes(config.model, 80)
    for model in (
        init_detector(config, str(weights), device="cpu"),
        load_detector(weights=weights),
    ):
        instances = inference_detector(model, str(image_path)).pred_instances.numpy()
        names = np.take(model.dataset_meta["classes"], instances.labels)
        assert_same_detections(names, instances.scores, instances.bboxes, expected)

    require_library("onnxruntime")
    input_size = predictor.preprocess(expected.image).pixels.shape[1:]
    reuse_dynamic_trace(monkeypatch)
    dynamic_path = tmp_path / "dynamic.onnx"
    fixed_path = tmp_path / "fixed.onnx"
    for size, onnx_path in ((None, dynamic_path), (input_size, fixed_path)):
        assert export_onnx(model, onnx_path, size)["scores"] < 1e-5
        assert_portable(onnx_path)
        assert_matches_validation(evaluate(onnx_path, data), pillow_metrics)
        actual = Predictor(onnx_path, threshold=0, runtime="onnxruntime")(image_path)
        assert_same_detections(actual.names, actual.scores, actual.boxes, expected)
        if expected.masks is not None:
            assert expected.masks.any()
            assert coco_mask.iou(actual.run_lengths[:1], expected.run_lengths[:1], [0]) == 1

        results = {path: Predictor(weights)(path) for path in (data / "val").glob("*.png")}
        example_path, example_result = max(results.items(), key=lambda pair: len(pair[1].scores))
        example_output = run_onnx_example(onnx_path, example_path, capsys)
        # Without `Predictor`, mask probabilities are averaged at the resized image's resolution.
        score_atol = 2e-6 if expected.masks is None else 1e-3
        assert_same_detections(*example_output, example_result, score_atol=score_atol)
    assert_padded_batch_equals_pytorch(model, dynamic_path)
    assert_close_in_bf16(fixed_path, image_path, expected, monkeypatch)
