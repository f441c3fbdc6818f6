"""Running the self-check in a thread, so that no prediction waits for it."""

import atexit
import threading
from concurrent.futures import CancelledError

import torch
from torch import nn

from ...compat.logs import log_warning
from ...errors import summarize_error
from ...ops.attention import FeatureLevels, attend_around_anchors
from ..attention_backends import AttentionShape, list_attention_shapes
from ..execution_plan import ExecutionPlan
from .fallback import select_verified_plan
from .process import cancel_tasks, raise_if_cancelled


def _load_attention_kernels(
    shape: AttentionShape, plan: ExecutionPlan, device: torch.device
) -> None:
    """Compile and load each variant of the forward kernel, which takes seconds at its first launch."""
    levels = FeatureLevels.from_sizes([(2, 2)] * shape.num_levels, device)
    token_count = 4 * shape.num_levels
    projection_dim = 3 * shape.num_heads * shape.num_levels * shape.num_points
    backend = (plan.attention_backend or "auto") if shape.backend == "auto" else shape.backend
    value_shape = (1, token_count, shape.num_heads, shape.head_dim)
    value = torch.zeros(value_shape, dtype=plan.dtype, device=device)
    for query_count in (token_count, 3):  # An encoder's queries are its tokens.
        projection = value.new_zeros(1, query_count, projection_dim)
        for anchor_dim in (2, 4):
            raise_if_cancelled()
            anchors = torch.zeros(1, query_count, shape.num_levels, anchor_dim, device=device)
            attend_around_anchors(value, levels, anchors, projection, backend)


class BackgroundCheck:
    """Verifies `plan` for `model`. `verified_plan` is None until then, and stays so after an error."""

    def __init__(self, plan: ExecutionPlan, model: nn.Module) -> None:
        self.verified_plan: ExecutionPlan | None = None
        # Listed now, because a prediction may override the model's backends while the thread runs.
        arguments = (plan, model, list_attention_shapes(model))
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)

    def start(self) -> None:
        """Start the check, unless it has been started."""
        if self._thread.ident is None:
            atexit.register(self._cancel)
            self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def _cancel(self) -> None:
        """End the thread before the interpreter does, which would abort the process inside torch."""
        cancel_tasks()
        self.wait()

    def _run(self, plan: ExecutionPlan, model: nn.Module, shapes: list[AttentionShape]) -> None:
        try:
            plan = select_verified_plan(plan, model, sync_ranks=False, attention_shapes=shapes)
            for shape in shapes:
                _load_attention_kernels(shape, plan, next(model.parameters()).device)
            self.verified_plan = plan
        except CancelledError:
            return
        except Exception as error:  # No caller could catch it.
            log_warning(
                f"The self-check could not run ({summarize_error(error)}). "
                "Prediction continues without custom kernels or CUDA graphs."
            )
