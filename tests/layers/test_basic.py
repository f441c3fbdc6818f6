import pytest
import torch
from torch import nn
from torch.testing import assert_close

from detr_plugins.layers.basic import Dropout, DropPath
from detr_plugins.ops.backends.cpu_dropout import CHUNK_SIZE


def test_dropout_drops_elements_independently_with_its_probability():
    dropout = Dropout(0.1)
    ones = torch.ones(4100, 1024, requires_grad=True)  # Three chunks.
    first_output = dropout(ones)
    second_output = dropout(ones)
    assert first_output.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert torch.autograd.grad(first_output.sum(), ones)[0].equal(first_output)
    mask = first_output == 0
    for axis, tolerance in ((0, 0.025), (1, 0.05)):  # Five standard deviations.
        assert (mask.float().mean(axis) - 0.1).abs().max() < tolerance
    shifts = 1, 2, 256, 1024, CHUNK_SIZE
    shifted_masks = [mask.flatten().roll(shift).view_as(mask) for shift in shifts]
    for other_mask in (second_output == 0, *shifted_masks):
        assert (mask & other_mask).float().mean().item() == pytest.approx(0.01, abs=3e-4)
    assert dropout.eval()(ones).equal(ones)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU()])
def test_dropout_with_activation_equals_activation_times_seeded_mask(activation, dtype):
    def apply_seeded_dropout(*arguments):
        torch.manual_seed(1)
        return Dropout(0.5)(*arguments)

    x, output_gradient = torch.randn(2, 37, 50, dtype=dtype).mT  # Not contiguous.
    x[0, :20] = torch.nan
    x.requires_grad_()
    actual = apply_seeded_dropout(x, activation)
    expected = activation(x) * apply_seeded_dropout(torch.ones_like(x))
    assert_close(actual, expected, equal_nan=True)
    (actual_gradient,) = torch.autograd.grad(actual, x, output_gradient)
    (expected_gradient,) = torch.autograd.grad(expected, x, output_gradient)
    assert_close(actual_gradient[1:], expected_gradient[1:])
    assert apply_seeded_dropout(x[:0], activation).shape == (0, 37)


@pytest.mark.parametrize("activation", [None, nn.ReLU()])
def test_bf16_dropout_equals_rounded_fp32_dropout(activation):
    x = torch.randn(300, 70).bfloat16()
    torch.manual_seed(0)
    actual = Dropout(0.1)(x, activation).bfloat16()
    torch.manual_seed(0)
    expected = Dropout(0.1)(x.float(), activation).bfloat16()
    assert actual.equal(expected)


def test_drop_path_drops_whole_images_and_preserves_the_mean():
    output = DropPath(0.2)(torch.ones(5000, 2, 3)).flatten(1)
    assert output.unique().tolist() == [0, 1.25]
    assert output.amin(1).equal(output.amax(1))
    assert output.mean().item() == pytest.approx(1, abs=0.03)
