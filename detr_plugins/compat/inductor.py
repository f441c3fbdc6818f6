"""Settings under which one compiled graph serves every image size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from unittest.mock import patch

import torch


@contextmanager
def compile_for_all_sizes() -> Iterator[None]:
    from torch._inductor import config, ir  # Inductor is slow to import.

    is_aligned = ir.is_aligned_realized_tensor

    def is_aligned_unless_logsumexp(tensor: Any, alignment: int) -> bool:
        """Skip attention's 3-D log-sum-exp. It needs no alignment, and the check guards on length % 8."""
        return len(tensor.get_size()) != 3 and is_aligned(tensor, alignment)

    with (
        torch._dynamo.config.patch(specialize_float=True, recompile_limit=64),
        # Two dimensions that are equal in the first call may differ later.
        cast(Any, torch.fx.experimental._config).patch(use_duck_shape=False),
        # This fusion would guard on the number of tokens.
        config.patch({"triton.mix_order_reduction": False}),
        patch.object(ir, "is_aligned_realized_tensor", is_aligned_unless_logsumexp),
    ):
        yield
