"""The process that runs a task's checks. It reports each at once, in case the next one hangs."""

import os
import sys
from copy import deepcopy
from typing import Any, cast

import torch
from mmengine.registry import init_default_scope

from ...compat.distributed import single_rank_process_group, wrap_in_ddp
from ...errors import summarize_error
from ..execution_plan import Component
from .check_runner import ERROR_PREFIX, MISMATCH_PREFIX, PASSED_LINE, Check, CheckTask
from .comparison import MismatchError, has_dropout, make_comparable
from .parity_checks import (
    check_assignment,
    check_attention,
    check_dropout,
    check_norms,
    check_prediction,
    check_resize,
    check_step,
    compile_for_shape,
)


def _run_check(check: Check, task: CheckTask) -> None:
    component, plan = check
    if component is Component.ATTENTION:
        for shape in task.attention_shapes:
            check_attention(shape, plan, task.device)
        return
    if component is Component.ASSIGNMENT:
        check_assignment(plan, task.device)
        return
    if component is Component.NORMS:
        check_norms(plan, task.device)
        return
    if component is Component.RESIZE:
        check_resize(task.device)
        return
    if component is Component.COMPILATION and task.batch_shape is not None:
        compile_for_shape(cast(Any, deepcopy(task.model)), plan, task.batch_shape)
    model = cast(Any, deepcopy(task.model)).train(plan.tuned_step)
    if plan.tuned_step and has_dropout(model):
        check_dropout(plan, task.device)
    make_comparable(model)
    if component is Component.PREDICTION:
        check_prediction(model, plan)
    elif task.uses_ddp:
        with single_rank_process_group(task.device):
            wrapper = wrap_in_ddp(
                model
            )  # It keeps the gradient accumulators that it creates alive.
            check_step(wrapper.module, plan)
    else:
        check_step(model, plan)


def run_checks(task: CheckTask) -> None:
    if task.device.type == "cuda":
        torch.cuda.set_device(task.device)
    for check in task.checks:
        torch.manual_seed(0)
        _run_check(check, task)
        print(PASSED_LINE, flush=True)


def main(task_path: str) -> None:
    init_default_scope("mmdet")
    torch.backends.cudnn.allow_tf32 = False  # So that fp32 is a reference.
    try:
        # The parent process wrote this file, in a private directory.
        run_checks(torch.load(task_path, weights_only=False))
    except MismatchError as error:
        print(f"{MISMATCH_PREFIX}{error}", flush=True)
    except Exception as error:  # After any error, the parent falls back to another plan.
        print(ERROR_PREFIX + summarize_error(error), flush=True)
    os._exit(0)  # Tearing down a corrupted CUDA context, or NCCL, can hang.


if __name__ == "__main__":
    if encoded_path := sys.stdin.buffer.read():  # It is empty if the parent has exited.
        main(os.fsdecode(encoded_path))
