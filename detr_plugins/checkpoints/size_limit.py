"""Limiting the size of a model whose config comes from a checkpoint."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..errors import InputError


@contextmanager
def limit_model_size(state_dict: Mapping[str, Tensor], source: str) -> Iterator[None]:
    """Raise `InputError` once this thread has created far more parameters than `state_dict` has."""
    thread_id = threading.get_ident()
    remaining_tensors = 4 * len(state_dict) + 1000
    remaining_elements = 4 * sum(tensor.numel() for tensor in state_dict.values()) + 10**8

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal remaining_tensors, remaining_elements
        if threading.get_ident() == thread_id:
            remaining_tensors -= 1
            remaining_elements -= parameter.numel()
            if remaining_tensors < 0 or remaining_elements < 0:
                raise InputError(f"{source} describes a model far larger than its weights.")

    with register_module_parameter_registration_hook(count_parameter):
        yield
