"""Collects the gradients that one call of backward() brings to a bank's lookups, and delivers them when it ends.

Autograd owns each pass, through the callback that ends it, so a backward() that fails is dropped with its gradients.
Passes go by autograd's own numbers, so those of different threads stay apart. Reentrant activation checkpointing runs a
backward() inside another, on a lookup that it has just recomputed. That inner call joins the outer one's pass.
"""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ._flight import Flight
from ._private import after_backward, backward_depth, backward_number, running_node_number

_PASSES_BETWEEN_SWEEPS = 32  # of those that are over


class Pass:
    def __init__(self, number: int, deliver: Callable[["Pass"], None]) -> None:
        self.number = number  # of the outermost backward()
        self.arrived: list[tuple[Flight, Tensor]] = []  # lookups, with their gradients
        self.armed = False  # the anchor has received a gradient, as it does not under torch.autograd.grad
        self.deliver: Callable[[Pass], None] | None = deliver  # None once the pass is over
        self.exposed: dict[tuple[int, ...], set[int]] = {}  # for LookupOrder: tables, by the running nodes
        self._nodes: dict[int, int] = {}  # by the number of each nested backward()
        after_backward(self._end_last)

    def running_nodes(self) -> tuple[int, ...]:
        """The numbers of those that have looked something up, outermost first."""
        number = backward_number()
        self._nodes = {outer: node for outer, node in self._nodes.items() if outer < number}
        self._nodes[number] = running_node_number()
        return tuple(self._nodes.values())

    @torch.compiler.disable  # or a backward() inside a compiled function would have this traced
    def _end_last(self) -> None:
        """Queues up again, behind the callbacks of DDP and FSDP, which run collectives and overwrite gradients."""
        after_backward(self._end)

    @torch.compiler.disable
    def _end(self) -> None:
        deliver, self.deliver = self.deliver, None
        try:
            if self.armed and self.arrived and deliver is not None:
                deliver(self)
        finally:
            self.arrived.clear()  # autograd's thread may hold this pass for a while after backward() returns


class Passes:
    """The running passes of one bank. Hold the engine's lock."""

    def __init__(self) -> None:
        self._by_number: dict[int, weakref.ref[Pass]] = {}
        self._thread = threading.local()

    def of_recomputation(self, deliver: Callable[[Pass], None], reentrant: bool) -> Pass:
        """For a forward during a backward(). Its gradient belongs to that backward().

        The thread remembers a reentrant one's pass, as an inner backward() recomputes again for a checkpoint in a
        checkpoint. Only a backward() that lies deeper on its stack may join that pass, because on a GPU one thread
        serves the backward() calls of all threads in turn.
        """
        depth, (outer_depth, outer) = backward_depth(), getattr(self._thread, "outer", (0, None))
        this_pass = self.current(outer if depth > outer_depth else None, deliver)
        if reentrant:
            self._thread.outer = depth, weakref.ref(this_pass)
        return this_pass

    @torch.compiler.disable
    def arm(self, _anchor: Tensor) -> None:
        reference = self._by_number.get(backward_number())
        if this_pass := reference and reference():
            this_pass.armed = True

    def current(self, outer: "weakref.ref[Pass] | None", deliver: Callable[[Pass], None]) -> Pass:
        """The pass of the running backward(): the one that it has, or else `outer` if that runs, or else a new one."""
        number = backward_number()
        reference = self._by_number.get(number, outer)
        this_pass = None if reference is None else reference()
        if this_pass is None or this_pass.deliver is None:
            this_pass = Pass(number, deliver)
        if len(self._by_number) >= _PASSES_BETWEEN_SWEEPS:
            self._by_number = {other: kept for other, kept in self._by_number.items() if kept()}
        self._by_number[number] = weakref.ref(this_pass)
        return this_pass
