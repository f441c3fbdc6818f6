import numpy as np
import psutil
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData

from detr_plugins.training.runner import SafeRunner


def collate_in_worker(samples):
    """Return `samples` as one batch, sent from a worker process."""
    (batch,) = SafeRunner.build_dataloader(
        {
            "dataset": samples,
            "sampler": range(len(samples)),
            "batch_size": len(samples),
            "num_workers": 1,
            "multiprocessing_context": "fork",
        }
    )
    return batch


def test_file_descriptor_count_is_independent_of_batch_size():
    samples = [
        {
            "inputs": torch.randint(256, (3, 80, 71 + index), dtype=torch.uint8),
            "data_samples": DetDataSample(
                gt_instances=InstanceData(bboxes=HorizontalBoxes(torch.rand(index % 3, 4)))
            ),
        }
        for index in range(128)
    ]
    initial_fd_count = psutil.Process().num_fds()
    batch = collate_in_worker(samples)
    assert psutil.Process().num_fds() - initial_fd_count < 10
    for expected, image, sample in zip(
        samples, batch["inputs"], batch["data_samples"], strict=True
    ):
        assert torch.equal(image, expected["inputs"])
        expected_boxes = expected["data_samples"].gt_instances.bboxes
        assert torch.equal(sample.gt_instances.bboxes.tensor, expected_boxes.tensor)


def test_tensors_of_any_dtype_and_strides_round_trip():
    tensors = [
        (100 * torch.rand(shape)).to(dtype).transpose(0, -1)
        for dtype in (torch.bool, torch.bfloat16, torch.int64, torch.float32)
        for shape in ((), (0, 4), (1, 1), (3, 5), (129, 131))
    ]
    batch = collate_in_worker([{"tensors": tensors}])
    for (actual,), expected in zip(batch["tensors"], tensors, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_bitmap_masks_round_trip():
    masks = np.zeros((3, 20, 30), np.uint8)
    masks[0, 4:9, 25:] = 1
    masks[1] = np.random.default_rng(0).integers(3, size=(20, 30))
    variants = [masks, masks[:0], masks.astype(bool), np.asfortranarray(masks)]
    batch = collate_in_worker([{"masks": BitmapMasks(variant, 20, 30)} for variant in variants])
    for actual, expected in zip(batch["masks"], variants, strict=True):
        np.testing.assert_array_equal(actual.masks, expected, strict=True)
