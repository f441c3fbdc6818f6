import pytest
import torch

from detr_plugins.data.dataset import CocoFolderDataset
from detr_plugins.evaluation.metrics import PanopticMetric


@pytest.mark.parametrize(("label_shift", "expected"), [(0, 100), (2, 0)])
def test_panoptic_metric_on_ground_truth_masks(label_shift, expected, shapes):
    steps = [{"type": name} for name in ("LoadImageFromFile", "LoadSegments", "PackDetInputs")]
    dataset = CocoFolderDataset(str(shapes), panoptic=True, test_mode=True, pipeline=steps)
    metric = PanopticMetric()
    metric.dataset_meta = {**dataset.metainfo, "things": [0, 1, 2]}
    for index in range(len(dataset)):
        sample = dataset[index]["data_samples"]
        masks = sample.gt_instances.masks.to_tensor(torch.long, "cpu")
        labels = sample.gt_instances.labels
        segment_ids = (labels + label_shift) % 5 + 1000 * torch.arange(len(labels))
        segment_map = (masks * segment_ids[:, None, None]).sum(0, True)
        metric.process(None, [{**sample.to_dict(), "pred_panoptic_seg": {"sem_seg": segment_map}}])
    assert metric.evaluate(4)["coco_panoptic/PQ"] == pytest.approx(expected)
