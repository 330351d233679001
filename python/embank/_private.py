"""Every private name of PyTorch that the package uses, each for something that no public name does.

A new release of PyTorch may change these without notice, so look here first when one breaks the package.
"""

import functools
import operator
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch._dynamo
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _foreach_utils

NO_BACKWARD = -1

Function = TypeVar("Function", bound=Callable[..., Any])

# A context in which tensor subclasses behave as plain tensors.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# A tensor of a subclass that has a shape but no memory.
make_wrapper = Tensor._make_wrapper_subclass
# How many times a tensor has been written in place.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
# Autograd's number for the backward() that this thread is serving, or NO_BACKWARD.
backward_number: Callable[[], int] = torch._C._current_graph_task_id
# The number that autograd will give to the next node that this thread makes.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
# True in a backward() with retain_graph.
retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# Calls a function at the end of the running backward(), unless that fails.
after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
# How many modes are watching operators, as tracers and counters do.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack

# Before this release, the hook that follows the accumulation of a gradient may not run if that gradient is None.
HOOKS_RUN_WITHOUT_GRADIENT = torch.__version__ >= "2.11"

# The operators through which PyTorch's tools reach a list of parameters or gradients.
FOREACH_PREFIX = "_foreach_"
FUSED_STEP_PREFIX = "_fused_"
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


class UnscalingOptimizer(torch.optim.Optimizer):
    """A GradScaler sets `grad_scale` and `found_inf` on such an optimizer, and does not wait for the GPU."""

    _step_supports_amp_scaling = True


def stream_getter(device: torch.device) -> Callable[[], int]:
    """What gives the address of the current stream, or 0 on the CPU. The public way costs a twentieth of a step."""
    return int if device.index is None else functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def allow_in_foreach(kind: type[Tensor]) -> None:
    """Otherwise one tensor of a subclass sends optimizers and clipping down their slow paths for the whole model."""
    _foreach_utils._foreach_supported_types.append(kind)
    sys.modules[torch.optim.Optimizer.__module__]._foreach_supported_types.append(kind)


def allow_in_compiled_code(kind: type[Tensor]) -> None:
    """Before PyTorch 2.8, torch.compile takes a subclass for a tensor only if it is listed."""
    if torch.__version__ < "2.8":
        torch._dynamo.config.traceable_tensor_subclasses.add(kind)


def traced_only_in_callers(function: Function) -> Function:
    """torch.compile may trace into the function, but never compiles it on its own."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def in_compiled_autograd() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def running_node_number() -> int:
    """Of the node whose backward is running. In a callback at the end of a backward(), that of the next to be made."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return next_node_number() if node is None else int(node._sequence_nr())


def in_reentrant_checkpoint() -> bool:
    """True while one repeats its forward. PyTorch, Megatron and DeepSpeed all name theirs CheckpointFunction."""
    return "Checkpoint" in type(torch._C._current_autograd_node()).__name__  # type: ignore[attr-defined]


def is_recomputing() -> bool:
    """True in a forward that repeats one which ran with gradients, for activation checkpointing or a compiled graph.

    Reentrant checkpointing is not that: its first forward ran without gradients.
    """
    if backward_number() == NO_BACKWARD:
        return False
    callers = ((frame.f_code.co_name, _module_of(frame)) for frame in _frames())
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return type(node).__name__ == "CompiledFunctionBackward" or ("recompute_fn", "torch.utils.checkpoint") in callers


def _frames() -> list[FrameType]:
    """The running calls, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(None)]


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _caller() -> FrameType:
    """The code whose call on a tensor has reached this package."""
    outside = (frame for frame in _frames() if not _module_of(frame).startswith(("embank.", "torch._dynamo.")))
    return next(frame for frame in outside if frame.f_code.co_name != "__torch_function__")


def backward_depth() -> int:
    """A number that grows with each call of backward() that this thread is inside."""
    return sum(_module_of(frame) == "torch.autograd" for frame in _frames())


def in_optimizer_or_clipping() -> bool:
    """A closure that an optimizer's step calls runs with gradients, and does not count."""
    tools = "torch.optim.", "torch.nn.utils.clip_grad"
    return not torch.is_grad_enabled() and any(_module_of(frame).startswith(tools) for frame in _frames())


def called_by_optimizer() -> bool:
    """True in an optimizer's own arithmetic, which lies in the module that defines its class."""
    caller = _caller()
    classes = (each for each in caller.f_globals.values() if issubclass(type(each), type))
    own = (each for each in classes if each.__module__ == _module_of(caller))
    return in_optimizer_or_clipping() and any(issubclass(each, torch.optim.Optimizer) for each in own)


def hidden_reduction() -> Any:
    """All that a tensor sees of an all_reduce in PyTorch 2.6 is a call of is_complex. For that, gives the operation."""
    caller = _caller()
    return caller.f_locals.get("op") if caller.f_code.co_name == "all_reduce" else None


def with_state_dict_hooks(state_dict: Function) -> Function:
    """For an optimizer's state_dict that does not call PyTorch's, which is what runs the hooks."""

    @functools.wraps(state_dict)
    def hooked(optimizer: Any) -> Any:
        for hook in optimizer._optimizer_state_dict_pre_hooks.values():
            hook(optimizer)
        return _passed_through(optimizer._optimizer_state_dict_post_hooks, optimizer, state_dict(optimizer))

    return cast(Function, hooked)


def with_load_hooks(load_state_dict: Function) -> Function:
    """The same for load_state_dict."""

    @functools.wraps(load_state_dict)
    def hooked(optimizer: Any, state_dict: Any) -> None:
        hooks = optimizer._optimizer_load_state_dict_pre_hooks
        load_state_dict(optimizer, _passed_through(hooks, optimizer, dict(state_dict)))
        for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            hook(optimizer)

    return cast(Function, hooked)


def _passed_through(hooks: dict[int, Any], optimizer: Any, state: Any) -> Any:
    for hook in hooks.values():
        if (changed := hook(optimizer, state)) is not None:
            state = changed
    return state


def running_ddp() -> DistributedDataParallel | None:
    """The DistributedDataParallel whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def abort_group(group: Any) -> None:
    torch.distributed.distributed_c10d._abort_process_group(group)


def has_hooks(module: torch.nn.Module) -> bool:
    """True if something runs around the module's forward or backward, or on the gradient of a parameter of its own."""
    hooks = [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
    for parameter in module.parameters(recurse=False):
        hooks += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]  # type: ignore[list-item]
    return any(hooks)


def has_optimizer_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")
