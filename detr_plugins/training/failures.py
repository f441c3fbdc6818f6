"""Replacing errors from inside a run with ones that name the setting to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine import Config

from ..configuration.override_validation import check_constructor_arguments
from ..configuration.overrides import Overrides


@contextmanager
def explain_failures(config: Config, overrides: Overrides) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        check_constructor_arguments(config, overrides, error)
        raise
    except torch.cuda.OutOfMemoryError as error:
        raise torch.cuda.OutOfMemoryError(
            f"The GPU ran out of memory at batch size {config.train_dataloader.batch_size}. "
            "Lower train_dataloader.batch_size and raise optim_wrapper.accumulative_counts to "
            "match, or set activation_checkpointing=True, or use smaller images."
        ) from error
