import pytest
import torch
from mmdet.evaluation import INSTANCE_OFFSET
from mmdet.structures import DetDataSample

from detr_plugins.detectors.masks import ImageMasks
from detr_plugins.heads.panoptic_merge import merge_masks_by_logit

from ..support import golden


def make_sample(input_size, original_size):
    height, width = input_size
    scale_factor = width / original_size[1], height / original_size[0]
    return DetDataSample(metainfo={"img_shape": (height, width), "scale_factor": scale_factor})


def test_detr_merge_matches_golden_segments():
    expected = golden.load_expected("panoptic_merge")
    logits = expected["logits"].reshape(-1, expected["logits"].shape[-1])
    masks = expected["masks"].reshape(-1, *expected["masks"].shape[-2:])
    input_size = tuple(expected["input_size"].tolist())
    sample = make_sample(input_size, expected["original_size"].tolist())
    logit_indices = torch.arange(logits.shape[1] - 1)
    image_masks = ImageMasks(sample, masks.__getitem__, input_size)
    image_masks.attach_segments_by_logit(logits, logit_indices, logit_indices <= 90, 0.85)

    codes = sample.pred_panoptic_seg.sem_seg[0]
    assert len(codes.unique()) == len(expected["segments"]) > 3
    for segment_id, label, is_thing, area in expected["segments"].tolist():
        (code,) = codes[expected["id_map"] == segment_id].unique().tolist()
        assert (code % INSTANCE_OFFSET, code >= INSTANCE_OFFSET) == (label, is_thing)
        assert (codes == code).sum() == area


def test_detr_merge_without_masks_returns_only_void():
    labels = torch.zeros(0, dtype=torch.long)
    masks = torch.zeros(0, 2, 2)
    segment_ids, kept_indices = merge_masks_by_logit(masks, labels, labels.bool(), (8, 8), (4, 6))
    assert segment_ids.tolist() == [[-1] * 6] * 4
    assert not len(kept_indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mask_dino_merge_matches_golden_segments(dtype):
    expected = golden.load_expected("mask_dino_r50")
    padded_size, input_size, original_size = expected["merge_sizes"].tolist()
    sample = make_sample(input_size, original_size)
    logits = expected["merge_logits"].to(dtype)
    masks = expected["merge_masks"].to(dtype)
    image_masks = ImageMasks(sample, masks.__getitem__, padded_size)
    image_masks.attach_segments_by_score(logits, torch.arange(133) < 80, 0.25)

    codes = sample.pred_panoptic_seg.sem_seg[0]
    expected_ids = expected["merge_id_map"]
    assert (codes == 133).equal(expected_ids == 0)
    assert len(codes.unique()) == len(expected_ids.unique()) > 3
    for segment_id, label, is_thing, _ in expected["merge_segments"].tolist():
        (code,) = codes[expected_ids == segment_id].unique().tolist()
        assert (code % INSTANCE_OFFSET, code >= INSTANCE_OFFSET) == (label, is_thing)
