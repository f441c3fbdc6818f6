"""transformers' RT-DETRv2 and D-FINE with random weights. Importing this module needs transformers."""

import torch
from torch.testing import assert_close

from .dependencies import require_library

require_library("transformers")
from tools.hf_models import build_hf_model  # noqa: E402


@torch.no_grad()
def save_random_hf_model(directory, name, backbone_overrides=None, **overrides):
    """Randomize every tensor, at a scale that preserves the activations' variance, and save it."""
    torch.manual_seed(0)
    model = build_hf_model(name, backbone_overrides, attn_implementation="eager", **overrides)
    for key, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif key.endswith((".weight", "running_var", ".scale", "reg_scale")):
            tensor.copy_((4 if "reg_scale" in key else 1) + 0.2 * torch.rand_like(tensor))
        elif key.endswith(("bias", "running_mean")):
            tensor.normal_(std=0.1)
    model.save_pretrained(directory)
    return model.double().eval()


def make_random_images(*size):
    return torch.rand(2, 3, *size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_same_outputs(detector, hf_model, images):
    actual = detector.double()(images, None, mode="tensor")
    expected = hf_model(images)
    assert expected.logits.std(1).min() > 1e-3
    assert_close(actual.logits[-1], expected.logits, atol=1e-5, rtol=0)
    assert_close(actual.boxes[-1], expected.pred_boxes, atol=1e-5, rtol=0)
