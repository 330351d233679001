"""A bank's lookup as autograd sees it: a Function in eager mode, custom operators when it is traced."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling

from ._flight import Flight, issue_ticket, redeem_ticket
from ._operators import operator
from ._tables import Selection
from ._trainer import Trainer, trainers
from ._uncompiled import uncompiled

_Rest = tuple[Trainer, Selection, Tensor, Tensor, Flight | None]  # what autograd need not look at
_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_under_functorch = torch._C._are_functorch_transforms_active
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def _is_recorded() -> bool:
    """True under a compiler or a tracer, which would not see a direct call into the library."""
    return is_dynamo_compiling() or _is_tracing() or _dispatch_modes() > 0


def _refuse_compiled_autograd() -> None:
    """It never runs the callback that ends a pass, so the update would be lost."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")  # slow to import
    if compiler is not None and compiler.in_compiled_autograd_region:
        raise RuntimeError("a bank cannot train under compiled autograd: turn off compiled_autograd")


def lookup(
    trainer: Trainer,
    selection: Selection,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    prepared: Flight | None = None,
) -> Tensor:
    anchor = trainer.anchor
    training = torch.is_grad_enabled() and (anchor.requires_grad or (weights is not None and weights.requires_grad))
    output: Tensor
    if _is_recorded():
        dtype = trainer.tables.layout.output_dtype
        output, _ = torch.ops.embank.bank_forward(
            trainer.handle,
            anchor,
            indices,
            offsets,
            weights,
            list(selection.features),
            selection.pooled,
            selection.width,
            dtype,
            training,
        )
    elif training:
        apply = _apply_directly if weights is None and not _under_functorch() else _EagerLookup.apply
        output = apply(anchor, weights, (trainer, selection, indices, offsets, prepared))
    else:
        output, _ = trainer.forward(selection, indices, offsets, weights, False, prepared)
    return output


def offsets_of(trainer: Trainer, selection: Selection, bags: Sequence[Tensor], totals: Sequence[int]) -> Tensor:
    """See Engine.offsets."""
    if _is_recorded():
        offsets: Tensor = torch.ops.embank.bank_offsets(trainer.handle, list(selection.features), bags, totals)
        return offsets
    return trainer.tables.offsets(selection.features, bags, totals)


class _EagerLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weights: Tensor | None, rest: _Rest) -> Tensor:
        trainer, selection, indices, offsets, prepared = rest
        output, flight = trainer.forward(selection, indices, offsets, weights, True, prepared)
        ctx.lookup = trainer, flight, flight.versions()  # save_for_backward is slower, and checks nothing under hooks
        return output

    @staticmethod
    @uncompiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        if not isinstance(ctx, FunctionCtx):  # a compiler's stand-in
            _refuse_compiled_autograd()
        if ctx.lookup is None:
            raise RuntimeError("backward reached a bank's lookup a second time: give the first retain_graph=True")
        trainer, flight, versions = ctx.lookup
        if flight.versions() != versions:
            raise RuntimeError("an inplace operation changed a bank's batch between its forward and its backward")
        if not _keeps_graph():
            ctx.lookup = None  # a loss that is kept for logging must not keep a workspace
        if flight.weights is None:
            return None, trainer.backward(flight, gradient, True, False), None
        train, differentiate_weights = ctx.needs_input_grad[:2]
        if train and differentiate_weights:
            train = _gradient_is_wanted(ctx.next_functions[0][0])
        of_weights = trainer.backward(flight, gradient, train, differentiate_weights)
        if of_weights is not None and torch.is_grad_enabled():
            of_weights = _WithoutDerivative.apply(of_weights, gradient, trainer.anchor)
        return None, of_weights, None


# Function.apply is a layer of Python over this, for functorch's transforms and for tensors that outlive them.
_apply_directly = super(torch.autograd.Function, _EagerLookup).apply  # type: ignore[attr-defined]


class _WithoutDerivative(torch.autograd.Function):
    """Under create_graph, keeps a result from passing for a constant of the tensors that it depends on."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise NotImplementedError("a bank has no double backward through the gradient of per_sample_weights")


def _gradient_is_wanted(leaf: Any) -> bool:
    """False under torch.autograd.grad(output, per_sample_weights), which must not train."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf))
    except RuntimeError:  # raised for a leaf that autograd.grad was asked about
        return True


def _trainer(handle: Tensor) -> Trainer:
    trainer = trainers.get(int(handle))
    if trainer is None:
        raise RuntimeError("the EmbeddingBank of this compiled graph no longer exists")
    return trainer


def _offsets_shape(handle: Tensor, features: list[int], bags: list[Tensor], totals: list[int]) -> Tensor:
    return bags[0].new_empty(sum(part.shape[0] for part in bags) + 1, dtype=torch.int32)


@operator("bank_offsets(Tensor bank, int[] features, Tensor[] bags, SymInt[] totals) -> Tensor", _offsets_shape)
def _offsets(handle: Tensor, features: list[int], bags: list[Tensor], totals: list[int]) -> Tensor:
    return _trainer(handle).tables.offsets(tuple(features), bags, totals)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, indices, offsets, _, features, pooled, width, dtype, _ = arguments
    rows = (offsets.shape[0] - 1) // len(features) if pooled else indices.shape[0]
    return indices.new_empty(rows, width, dtype=dtype), indices.new_empty(1, dtype=torch.uint8)


_BATCH = "Tensor indices, Tensor offsets, Tensor? weights, int[] features, bool pooled, SymInt width"


@operator(
    f"bank_forward(Tensor bank, Tensor anchor, {_BATCH}, ScalarType dtype, bool training) -> (Tensor, Tensor)",
    _forward_shapes,
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    handle, _, indices, offsets, weights, features, pooled, width, _, training = arguments
    selection = Selection(tuple(features), pooled, width)
    if training:
        indices, offsets, weights = _copies(indices, offsets, weights)
    output, flight = _trainer(handle).forward(selection, indices, offsets, weights, training)
    return output, issue_ticket(output.device, flight if training else None)


def _copies(indices: Tensor, offsets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The compiler may reuse an operator's inputs once it returns, and the update comes later."""
    return indices.clone(), offsets.clone(), None if weights is None else weights.clone()


def _backward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    _, _, gradient, _, _, weights, *_, differentiate_weights = arguments
    of_weights = weights.new_empty(weights.shape) if differentiate_weights else gradient.new_empty(0)
    return gradient.new_empty(1, dtype=torch.float32), of_weights


@operator(
    f"bank_backward(Tensor bank, Tensor ticket, Tensor gradient, {_BATCH}, bool train, bool differentiate_weights)"
    " -> (Tensor, Tensor)",
    _backward_shapes,
)
def _backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns a gradient for the anchor in fused mode too: the compiler deletes an operator whose result is unused."""
    handle, ticket, gradient, indices, offsets, weights, features, pooled, width, train, differentiate = arguments
    _refuse_compiled_autograd()
    trainer = _trainer(handle)
    flight = redeem_ticket(ticket)
    if flight is None:
        selection = Selection(tuple(features), pooled, width)
        _, flight = trainer.forward(selection, *_copies(indices, offsets, weights), True)
    of_weights = trainer.backward(flight, gradient.clone() if trainer.fused else gradient, train, differentiate)
    return gradient.new_zeros(1, dtype=torch.float32), gradient.new_empty(0) if of_weights is None else of_weights


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    handle, _, indices, offsets, weights = inputs[:5]
    ctx.save_for_backward(handle, output[1], indices, offsets, weights)
    ctx.selection = inputs[5:8]


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    handle, ticket, *batch = ctx.saved_tensors
    train, differentiate_weights = ctx.needs_input_grad[1], ctx.needs_input_grad[4]
    of_anchor, of_weights = torch.ops.embank.bank_backward(
        handle, ticket, gradient, *batch, *ctx.selection, train, differentiate_weights
    )
    return None, of_anchor if train else None, None, None, of_weights if differentiate_weights else None, *[None] * 5


torch.library.register_autograd("embank::bank_forward", _differentiate, setup_context=_save)
