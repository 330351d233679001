"""Keeps torch.compile out of the functions that call the library."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._compile import _disable_dynamo  # torch.compiler.disable would import the compiler now

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame


def uncompiled(function: Function) -> Function:
    """Like torch.compiler.disable, but marks the function's code and adds no wrapper, so a call costs nothing more."""
    if not hasattr(_frames, "_FrameExecStrategy"):  # PyTorch 2.6
        return _disable_dynamo(function)  # type: ignore[return-value]
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))  # and what it calls
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # or a compiled caller would inline it
    return function
