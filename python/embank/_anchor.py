"""A bank's one parameter, the anchor, and its gradient.

PyTorch's tools walk a model's parameters, and the tables are not among them. What a tool does to the anchor or to its
gradient either carries over to the tables, or is harmless, or is refused here.
"""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakTensorKeyDictionary

from ._calls import name_of, read_by, tensors_in, written_by
from ._private import (
    FUSED_STEP_PREFIX,
    UNSCALE,
    allow_in_compiled_code,
    allow_in_foreach,
    as_plain_tensors,
    called_by_optimizer,
    hidden_reduction,
    traced_only_in_callers,
    version_of,
)
from ._scaler import SCALER_ON_FUSED_BANK
from .errors import EmbankError

if TYPE_CHECKING:
    from ._trainer import Trainer

_NOT_A_PARAMETER = (
    "a bank's tables are not parameters, so writing to its anchor, as averaging or initializing a model's parameters "
    "does, would miss them: leave the anchor out, and work on bank.weight(table) or on the model's state_dict()"
)
_FROM_OUTSIDE = (
    "a bank's anchor only stands for its tables, so a gradient from outside the bank, such as a penalty over "
    "model.parameters(), would miss them: leave the anchor out, and use bank.all_rows(table) or weight_decay"
)
_SPENT = (
    "a fused EmbeddingBank has applied its gradient by the end of backward(), so that cannot be clipped or scaled: "
    "make the bank with fused=False"
)
_ONLY_THE_NORM = (
    "the gradient of a bank's anchor is the 2-norm of the tables' gradient, so {} would miss the tables: clip with "
    "clip_grad_norm_ and norm_type=2, or give the bank's optimizer a max_gradient"
)
_FALSE_MEASURE = (
    "the gradient of a bank's anchor is the 2-norm of the tables' gradient, so a factor that comes from its maximum, "
    "mean, sum or another norm would be wrong for the tables: clip with clip_grad_norm_ and norm_type=2, or give the "
    "bank's optimizer a max_gradient. If you only log that measure, take it after the scaling or leave the anchor out"
)
_NOT_A_MULTIPLE = (
    "the gradient of a bank's anchor only stands for the tables' gradient, so it can be replaced only by a multiple of "
    "itself, such as grad / 2, or by zeros_like(anchor): train with backward(), leave the anchor out of other "
    "changes, and clip with clip_grad_norm_ or the max_gradient of the bank's optimizer"
)
_CHANGED_BY_A_HOOK = (
    "a hook on a bank's anchor cannot change the tables' gradient: leave the anchor out, and put the hook on the "
    "bank's output, or give the bank's optimizer a max_gradient"
)
_NOT_ITS_ANCHOR = (
    "a bank's tables are not parameters, so another anchor, as torch.func.functional_call puts in, would not bring "
    "other tables: leave the anchor out, or build the model from bank.to_modules()"
)
_ALREADY_AVERAGED = (
    "a fused EmbeddingBank has averaged its gradient over the ranks by the end of backward(), so a sum would miss the "
    "tables: make the bank with fused=False. Or leave the anchor out and, for a sum, use gradient_scale=1"
)
NOT_SHARDED = (
    "this bank is not sharded over the ranks that share the model, so each rank would train a copy of its own: make "
    "it with process_group=, or freeze it"
)

_ALIASES = ("get data", "detach", "view", "view_as", "reshape", "flatten", "ravel", "squeeze", "unsqueeze", "getitem")
_SHIFTS = ("sub", "rsub", "clone", "to", "double", "half", "bfloat16")
_COPIES = ("clone", "to", "cpu", "cuda")
_STEPS = ("add_", "sub_", "mul_", "div_", "addcmul_", "addcdiv_")  # how optimizers write, unless they are fused
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
_ZEROS = ("zeros_like", "new_zeros")
_NORMS = ("norm", "linalg_vector_norm", "linalg_norm")
_BY_ELEMENT = ("abs", "absolute", "max", "amax", "mean", "sum", "median")

_known_zeros = WeakTensorKeyDictionary()  # each with its count of writes when it was made


class Guarded(Tensor):
    """The anchor, its gradient, or an alias of either."""

    trainer: Callable[[], "Trainer | None"]  # a weak reference

    @classmethod
    @traced_only_in_callers  # compiled alone, it would read the attribute by calling itself
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() and getattr(func, "__name__", None) == "__get__":
            with as_plain_tensors():  # reading an attribute need not break the compiler's graph
                return func(*args)
        return _guarded_call(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._unguarded(copy=True))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unguarded(copy=False).__reduce_ex__(protocol)

    def _unguarded(self, copy: bool) -> Tensor:
        with as_plain_tensors():
            values = self.detach().clone() if copy else self.detach()
            return Parameter(values, self.requires_grad) if isinstance(self, Parameter) else values


class Anchor(Guarded, Parameter):
    pass


class AnchorGradient(Guarded):
    pass


class Multiple(Guarded):
    """A product or quotient of the anchor's gradient. It is watched only so that its own multiples are known too."""


allow_in_compiled_code(Anchor)
allow_in_foreach(Anchor)
allow_in_foreach(Multiple)
allow_in_foreach(AnchorGradient)

Kind = TypeVar("Kind", bound=Guarded)


def guarded(tensor: Tensor, kind: type[Kind], trainer: "Trainer") -> Kind:
    """Changes the tensor's class, so that whoever holds it already, such as an optimizer, is guarded too."""
    tensor.__class__ = kind
    assert isinstance(tensor, kind)
    tensor.trainer = weakref.ref(trainer)
    return tensor


@torch.compiler.disable
def _guarded_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    with as_plain_tensors():
        if name.startswith("get ") and name != "get data":
            return func(*args)
        read = read_by(name, args, kwargs)
        if name in ("set grad", "delete grad") and (trainer := _of(args[0])):
            return _assign_gradient(trainer, args[0], args[1] if args[1:] else None)
        if name in ("requires_grad_", "set requires_grad"):
            _follow_requires_grad(name, args[0], *args[1:], *kwargs.values())
        if name in _HOOKS and (trainer := _of(args[0])) and args[0] is trainer.anchor:
            trainer.asked_for_gradient += 1  # or the hook would find None
            if name == "register_hook":
                args = args[0], functools.partial(_run_reading_hook, args[0].trainer, args[1])
        args = _with_copies_to_work_on(name, args, kwargs)
        if name != UNSCALE:
            for target in written_by(name, args, kwargs):
                if trainer := _of(target):
                    operand = args[1] if args[1:] else None
                    if isinstance(target, Anchor):
                        _check_anchor_write(trainer, name, operand, kwargs.get("alpha", 1))
                    else:
                        _check_gradient_write(trainer, name, operand)
        # Unlike `.data`, copy_ and detach count writes, which is how those on a GPU are seen without a wait.
        if name == "set data" and isinstance(args[0], AnchorGradient):
            func = Tensor.copy_
        if name == "grad":
            return _autograd_grad([trainer for tensor in read if (trainer := _of(tensor))], func, args, kwargs)
        result = args[0].detach() if name == "get data" else func(*args, **kwargs)
        results = list(tensors_in([result]))
        for position, tensor in enumerate(read):
            if trainer := _of(tensor):
                # A foreach operator gives one result for each place in its lists.
                own = [results[position % len(results)]] if isinstance(result, list | tuple) and results else results
                follow = _follow_anchor if isinstance(tensor, Anchor) else _follow_gradient
                follow(trainer, tensor, name, args, kwargs, own)
            elif type(tensor) is Multiple and isinstance(result, Tensor):
                _follow_multiple(tensor, name, args, result)
        return result


def _of(tensor: Tensor) -> "Trainer | None":
    return tensor.trainer() if isinstance(tensor, Anchor | AnchorGradient) else None


def _autograd_grad(trainers: list["Trainer"], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch.autograd.grad refuses an input that gets no gradient, so lookups give their anchors a zero meanwhile."""
    for trainer in trainers:
        trainer.asked_for_gradient += 1
    try:
        return func(*args, **kwargs)
    finally:
        for trainer in trainers:
            trainer.asked_for_gradient -= 1


def check_stand_in(trainer: "Trainer", anchor: Tensor) -> None:
    """For a forward that finds another tensor in the anchor's place. An alias stands for the same tables."""
    with as_plain_tensors():
        if _of(anchor) is not trainer or anchor.data_ptr() != trainer.anchor.data_ptr():
            raise EmbankError(_NOT_ITS_ANCHOR)


def _trains(trainer: "Trainer | None") -> bool:
    """Where no table trains, nothing that is done to the anchor's gradient can miss one."""
    return trainer is not None and any(map(trainer.tables.trains, range(len(trainer.tables.names))))


def _run_reading_hook(trainer: Callable[[], "Trainer | None"], hook: Callable[[Tensor], Any], gradient: Tensor) -> None:
    """The tables' gradient does not pass through the anchor's hooks, so they may only look."""
    version = version_of(gradient)
    result = hook(gradient)
    if (version_of(gradient) != version or (result is not None and result is not gradient)) and _trains(trainer()):
        raise EmbankError(_CHANGED_BY_A_HOOK)


def _follow_requires_grad(name: str, anchor: Tensor, wanted: bool = True) -> None:
    """An assignment that only undoes `requires_grad = False` restores what was there, as Lightning's toggles do."""
    trainer = _of(anchor)
    if trainer and anchor is trainer.anchor and wanted and (name == "requires_grad_" or anchor.requires_grad):
        trainer.thaw()


def _with_copies_to_work_on(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Some tools write to gradients in ways that must reach the tables only once, or not at all."""
    if name == UNSCALE:
        return _unscaled_apart(args[0], args[2]), *args[1:]
    if kwargs.get("grad_scale") is not None:  # a fused optimizer, which unscales as it steps
        return args[0], _unscaled_apart(args[1], kwargs["grad_scale"].reciprocal()), *args[2:]
    adds_lists = name == "add_" and "alpha" in kwargs and args[1:] and isinstance(args[0], list | tuple)
    if adds_lists and any(isinstance(tensor, AnchorGradient) for tensor in args[0]) and called_by_optimizer():
        return _copies(args[0]), *args[1:]  # SGD adds Nesterov's momentum to the gradients themselves
    return args


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() if isinstance(tensor, AnchorGradient) else tensor for tensor in tensors]


def _unscaled_apart(gradients: list[Tensor], inverse_scale: Tensor) -> list[Tensor]:
    copies = _copies(gradients)
    for gradient in gradients:
        if trainer := _of(gradient):
            if not trainer.fused:
                trainer.pending.unscale(inverse_scale)
            elif inverse_scale != 1:
                raise EmbankError(SCALER_ON_FUSED_BANK)
    return copies


def _check_anchor_write(trainer: "Trainer", name: str, source: Any, alpha: Any) -> None:
    """A dense optimizer may step the anchor. It does that only while there is a gradient, and from no other anchor."""
    if name in ("copy_", "set data") and _of(source) is trainer:
        return
    mixes_banks = isinstance(source, Anchor) and _of(source) is not trainer
    if trainer.anchor.grad is None or not (name in _STEPS or name.startswith(FUSED_STEP_PREFIX)) or mixes_banks:
        raise EmbankError(_NOT_A_PARAMETER)
    adds = name == "add_" and not isinstance(alpha, Tensor) and alpha > 0
    trainer.pending.note_dense_step(adds, subtracts=name == "sub_")


def _check_gradient_write(trainer: "Trainer", name: str, operand: Any) -> None:
    pending = trainer.pending
    pending.note_write()
    if name == "zero_" or (name in ("fill_", "mul_") and _is_zero(operand)):
        pending.check_clearing()
    elif name in ("copy_", "set data"):
        _check_new_gradient(trainer, operand)
    elif trainer.fused:
        if _trains(trainer):
            raise EmbankError(_SPENT)
    elif name not in ("mul_", "div_") or not _is_factor(operand):
        raise EmbankError(_ONLY_THE_NORM.format(name))
    elif _may_be_false_measure(trainer, operand):
        raise EmbankError(_FALSE_MEASURE)


def _check_new_gradient(trainer: "Trainer", value: Any) -> None:
    """A tensor's value does not tell how it was computed, so only those pass that were seen being made."""
    pending = trainer.pending
    if not isinstance(value, Tensor) or (isinstance(value, AnchorGradient) and _of(value) is trainer):
        return
    if _known_zeros.get(value) == _writes_to(value):
        pending.check_clearing()
    elif (trainer.anchor.grad is None or pending.multiples.get(value) != _writes_to(value)) and _trains(trainer):
        raise EmbankError(_SPENT if trainer.fused and trainer.anchor.grad is not None else _NOT_A_MULTIPLE)


def _assign_gradient(trainer: "Trainer", anchor: Tensor, value: Tensor | None) -> None:
    if anchor is trainer.anchor:
        if value is None:
            trainer.pending.check_clearing()
        elif _of(value) is not trainer:
            _check_new_gradient(trainer, value)
            value = trainer.pending.gradient.copy_(value.detach())
            trainer.pending.note_write()
    anchor.grad = value


def _follow_anchor(
    trainer: "Trainer", anchor: Tensor, name: str, args: tuple[Any, ...], _: dict[str, Any], results: list[Tensor]
) -> None:
    """Refuses the gradient that would come back through what was made from the anchor.

    That may be zero by the time that it reaches the anchor, whose value is zero, so each step on the way is watched.
    """
    if name == "backward" or (name == "mul" and any(map(_is_zero, args))):
        return
    for made in results:
        if name in _ZEROS:
            _known_zeros[made] = _writes_to(made)
        if made.grad_fn is not None:
            made.register_hook(_refuse_outside_gradient)
        if name in _ALIASES or (made.grad_fn is not None and name in _SHIFTS and made.numel() == 1):
            _guard_alike(made, anchor, trainer)


def _follow_gradient(
    trainer: "Trainer",
    gradient: Tensor,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    results: list[Tensor],
) -> None:
    if name in _NORMS:
        order = kwargs.get("ord", kwargs.get("p", args[1] if args[1:] else 2))
        trainer.pending.read_by_element = order not in (None, "fro", 2)
    elif name in _BY_ELEMENT:
        trainer.pending.read_by_element = True
    elif name == "all_reduce":
        _follow_reduction(trainer, kwargs["op"])
    elif name == "is_complex" and (operation := hidden_reduction()) is not None:
        _follow_reduction(trainer, operation)
    for made in results:
        if name in _ALIASES:
            _guard_alike(made, gradient, trainer)
        elif name in _ZEROS:
            _known_zeros[made] = _writes_to(made)
        elif name in _COPIES:
            trainer.pending.multiples[made] = _writes_to(made)
        elif not trainer.fused and _is_scaling(trainer, name, gradient, args):
            trainer.pending.multiples[made] = _writes_to(made)
            if type(made) is Tensor and not isinstance(args[0], list | tuple):  # lists are the optimizers' own work
                guarded(made, Multiple, trainer)


def _follow_multiple(multiple: Multiple, name: str, args: tuple[Any, ...], made: Tensor) -> None:
    trainer, writes = multiple.trainer(), int(name.endswith("_"))
    if trainer is None or trainer.pending.multiples.get(multiple) != _writes_to(multiple) - writes:
        return
    if name in _COPIES or _is_scaling(trainer, name.removesuffix("_"), multiple, args):
        if type(made) is Tensor:
            guarded(made, Multiple, trainer)
        if type(made) is Multiple:
            trainer.pending.multiples[made] = _writes_to(made)


def _follow_reduction(trainer: "Trainer", operation: Any) -> None:
    if torch.distributed.get_world_size() == 1:
        return
    if not trainer.tables.sharded:
        raise EmbankError(NOT_SHARDED)
    has_averaged = trainer.fused and "gradient_scale" not in trainer.tables.config["optimizer"]
    if has_averaged and operation == torch.distributed.ReduceOp.SUM and _trains(trainer):
        raise EmbankError(_ALREADY_AVERAGED)
    trainer.pending.note_write()


def _is_scaling(trainer: "Trainer", name: str, gradient: Tensor, args: tuple[Any, ...]) -> bool:
    if name not in ("mul", "div") or len(args) != 2:
        return False
    factor = args[0] if args[1] is gradient and name == "mul" else args[1]
    return _is_factor(factor) and not _may_be_false_measure(trainer, factor)


def _may_be_false_measure(trainer: "Trainer", factor: Any) -> bool:
    """With one element, the gradient's maximum or mean is the tables' 2-norm, which theirs is not.

    A number does not show what it was computed from. So after such a measure only a count passes, as of micro-batches.
    """
    is_count = not factor.is_floating_point() if isinstance(factor, Tensor) else isinstance(factor, int)
    return trainer.pending.read_by_element and not is_count


def _is_factor(operand: Any) -> bool:
    """A mask, or the gradient itself, would have an element for each of the tables' elements."""
    is_mask = isinstance(operand, Tensor) and operand.dtype == torch.bool and operand.ndim > 0
    return not (is_mask or isinstance(operand, AnchorGradient | Multiple))


def _guard_alike(made: Tensor, source: Tensor, trainer: "Trainer") -> None:
    kind: Any = type(source)
    if issubclass(kind, type(made)):
        guarded(made, kind, trainer)  # type: ignore[type-var]


def _writes_to(tensor: Tensor) -> int:
    """PyTorch keeps no count for a tensor that was made in inference mode."""
    return 0 if tensor.is_inference() else version_of(tensor)


def _is_zero(operand: Any) -> bool:
    return isinstance(operand, int | float) and operand == 0


def _refuse_outside_gradient(gradient: Tensor | None) -> None:
    """Zero passes, because `0 * parameter.sum()` is how people keep DDP from missing an unused parameter."""
    if gradient is not None and gradient.any():
        raise EmbankError(_FROM_OUTSIDE)
