"""The accuracy of low-precision prediction on a GPU."""

import pytest

from detr_plugins import Predictor
from detr_plugins.data.splits import DataFolder
from detr_plugins.evaluation.scoring import evaluate_detections
from detr_plugins.inference.dataset_inference import predict_dataset


@pytest.mark.gpu
def test_bf16_prediction_has_the_ap_of_fp32(real_data):
    annotations = DataFolder(real_data / "coco_val45").source("test").load()
    ap_by_precision = {}
    for precision in ("fp32", "bf16"):
        predictor = Predictor("facebook/detr-resnet-50", threshold=0, precision=precision)
        detections = list(predict_dataset(predictor, annotations))
        ap_by_precision[precision] = evaluate_detections(annotations, detections, True).metrics[
            "AP"
        ]
    assert ap_by_precision["bf16"] == pytest.approx(ap_by_precision["fp32"], abs=0.005)
