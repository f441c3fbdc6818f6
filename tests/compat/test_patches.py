"""MMDetection's own configs run under the patches, with unchanged results."""

import sys

import pytest
import torchvision.ops
from mmdet.apis import inference_detector, init_detector

from ..support.forks import get_mmdet_tool_path
from ..support.mmdet_models import make_mmdet_runner_config
from ..support.runs import copy_dataset, run_process


@pytest.mark.slow
def test_mmdet_config_trains_and_tests_under_mim(shapes, tmp_path):
    """The config imports no plugin, and its checkpoint holds types that torch rejects by default."""
    config = tmp_path / "mmdet_config.py"
    make_mmdet_runner_config("deformable", shapes, tmp_path).dump(config)
    assert "detr_plugins" not in config.read_text()
    run_process(
        sys.executable, get_mmdet_tool_path("train.py"), config
    )  # `mim train` would start it twice.
    weights = tmp_path / "epoch_1.pth"
    detector = init_detector(config, str(weights), device="cpu", palette="random")

    def label_with_detections(content):
        content["annotations"] = annotations = []
        for image in content["images"]:
            path = shapes / "val" / image["file_name"]
            detections = inference_detector(detector, str(path)).pred_instances
            boxes = torchvision.ops.box_convert(detections.bboxes, "xyxy", "xywh").tolist()
            for box, label in zip(boxes, detections.labels.tolist(), strict=True):
                record = {"image_id": image["id"], "category_id": label + 1, "bbox": box}
                annotations.append(
                    {**record, "id": len(annotations) + 1, "area": box[2] * box[3], "iscrowd": 0}
                )

    data = copy_dataset(shapes, tmp_path / "data", label_with_detections)
    test_config = make_mmdet_runner_config("deformable", data, tmp_path)
    test_config.test_dataloader.batch_size = 1  # Padding would change the detections.
    test_config.dump(config)
    output = run_process("mim", "test", "mmdet", config, "--checkpoint", weights).stdout
    assert "coco/bbox_mAP: 1.0000" in output


@pytest.mark.slow
def test_importing_the_plugin_changes_no_mmdet_result():
    script = """
import sys, torch, mmdet.apis
from mmdet.registry import MODELS
from mmengine import Config, init_default_scope
def predict_boxes():
    torch.manual_seed(0)
    config = Config.fromfile(mmdet.__path__[0] + '/.mim/configs/dino/dino-4scale_r50_8xb2-12e_coco.py')
    config.model.update(num_queries=9)
    config.model.backbone.init_cfg = None
    model = MODELS.build(config.model)
    model.init_weights()
    sample = mmdet.structures.DetDataSample(metainfo=dict(img_shape=(64, 64), scale_factor=(1, 1)))
    predictions = model.eval().test_step(dict(inputs=[255 * torch.rand(3, 64, 64)], data_samples=[sample]))
    return predictions[0].pred_instances.bboxes, dict(MODELS.module_dict)
init_default_scope('mmdet')
boxes_before, registry_before = predict_boxes()
assert 'detr_plugins' not in sys.modules
import detr_plugins
boxes_after, registry_after = predict_boxes()
print('equal:', boxes_before.equal(boxes_after) and registry_before.items() < registry_after.items())
"""
    assert "equal: True" in run_process(sys.executable, "-c", script).stdout
