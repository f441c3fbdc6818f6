"""Compiling the methods that modules list in `compiled_methods`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat.inductor import compile_for_all_sizes
from ..compat.logs import log_warning
from ..errors import summarize_error
from ..transformers.protocols import Compilable


class Compiler:
    """Modules of one type share one compiled graph, which serves every image size."""

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        self.enabled = enabled
        self.missed_shapes: list[tuple[int, ...]] = []  # Those that ran uncompiled.
        self._missed_type_names: set[str] = set()
        if not enabled:
            return
        self._compiled_call = torch.compile(self._call_and_track_misses, dynamic=True)
        for module in model.modules():
            for name in module.compiled_methods if isinstance(module, Compilable) else ():
                method = getattr(type(module), name)
                setattr(module, name, partial(self._dispatch_call, method, module))

    def _dispatch_call(self, method: Callable, module: nn.Module, *arguments: Any) -> Any:
        if self.enabled:
            return self._compiled_call(method, module, *arguments)
        return method(module, *arguments)

    def _call_and_track_misses(self, method: Callable, module: nn.Module, *arguments: Any) -> Any:
        if not torch.compiler.is_compiling():  # Nothing may compile during a graph capture.
            self._missed_type_names.add(type(module).__name__)
        return method(module, *arguments)

    def run_with_fallback[Result](
        self, function: Callable[[], Result], image_shape: Sequence[int], is_replay: bool = False
    ) -> Result:
        """Call `function`. If compilation fails, disable it for good and call `function` again."""
        if is_replay or not self.enabled:
            return function()
        try:
            with compile_for_all_sizes():
                result = function()
        except torch._dynamo.exc.TorchDynamoException as error:
            self.enabled = False
            log_warning(
                f"Compilation failed ({summarize_error(error)}). The run continues uncompiled."
            )
            return function()
        if self._missed_type_names:
            shape = tuple(image_shape)
            type_names = ", ".join(sorted(self._missed_type_names))
            log_warning(
                f"Images of shape {shape} do not fit the compiled {type_names}, and run uncompiled."
            )
            self.missed_shapes.append(shape)
            self._missed_type_names.clear()
        return result
