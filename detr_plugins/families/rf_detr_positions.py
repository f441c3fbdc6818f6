"""Converting the non-square position embedding of an `rfdetr` file to the square one of `WindowedViT`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _compute_inverse_resize_matrix(length: int, grid_size: int) -> Tensor:
    """Return the (grid_size, length) right inverse of antialiased bicubic resizing to `length`."""
    identity = torch.eye(grid_size, dtype=torch.float64)[None, None]
    resize_matrix = F.interpolate(identity, (length, grid_size), mode="bicubic", antialias=True)
    return torch.linalg.pinv(resize_matrix[0, 0])


def to_square_position_embedding(embedding: Tensor, height: int, width: int) -> Tensor:
    """Return a square embedding that the backbone resizes to exactly this `height` by `width` one.

    Embeddings have the shape (1, 1 + positions, embed_dim), with the class token's position first.
    """
    grid_size = max(height, width)
    grid = embedding[0, 1:].double().unflatten(0, (height, width))
    row_matrix = _compute_inverse_resize_matrix(height, grid_size)
    column_matrix = _compute_inverse_resize_matrix(width, grid_size)
    square_grid = torch.einsum("yh,xw,hwc->yxc", row_matrix, column_matrix, grid)
    return torch.cat([embedding[:, :1], square_grid.flatten(0, 1)[None].to(embedding)], 1)
