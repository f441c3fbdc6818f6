import torch
import torch.nn.functional as F
from mmcv.ops import modulated_deform_conv
from mmdet.models import DyHead
from torch.testing import assert_close
from torchvision.ops import deform_conv2d

from detr_plugins.transformers.dynamic_encoder import DynamicEncoder

from ..support.feature_pyramids import make_feature_pyramid
from ..support.models import perturb_weights


def convolve_with_torchvision(x, offsets, modulation, weight, bias, stride, padding, *_):
    """Replace mmcv's compiled `modulated_deform_conv2d`."""
    output_size = F.conv2d(x, weight, None, stride, padding).shape[2:]
    offsets = F.interpolate(offsets, output_size, mode="bilinear")
    modulation = F.interpolate(modulation, output_size, mode="bilinear")
    return deform_conv2d(x, offsets, weight, bias, stride, padding, mask=modulation)


@torch.no_grad()
def test_output_matches_mmdet_dyhead(monkeypatch):
    monkeypatch.setattr(modulated_deform_conv, "modulated_deform_conv2d", convolve_with_torchvision)
    feature_maps, memory = make_feature_pyramid([(13, 10), (7, 5), (4, 3)], 32)
    reference = perturb_weights(DyHead(32, 32, 2)).double()
    encoder = DynamicEncoder(32, 2).double()
    encoder.load_state_dict(reference.dyhead_blocks.state_dict())
    assert_close(encoder(memory, None).maps(), list(reference(feature_maps)))
