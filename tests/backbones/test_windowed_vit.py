import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from detr_plugins.backbones.windowed_vit import resize_position_embedding
from detr_plugins.errors import InputError

from ..support.models import build_tiny_model


@pytest.mark.parametrize("size", [(7, 7), (3, 20), (16, 5), (1, 2)])
def test_resized_position_embedding_matches_antialiased_bicubic_interpolation(size):
    embedding = torch.randn(49, 3, dtype=torch.float64)
    expected = F.interpolate(embedding.T.view(1, 3, 7, 7), size, mode="bicubic", antialias=True)
    actual = resize_position_embedding(embedding, *size)
    assert_close(actual, expected[0].permute(1, 2, 0), atol=1e-9, rtol=1e-9)


def test_image_size_that_is_not_a_multiple_of_the_window_stride_is_rejected():
    with pytest.raises(InputError, match="multiples of 32, not 48×64"):
        build_tiny_model("rf_detr_nano").backbone(torch.zeros(1, 3, 64, 48))
