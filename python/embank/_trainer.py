"""When a bank's gradients are applied: at the end of backward(), or at the optimizer's step."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._abi import lib
from ._flight import Flight
from ._memory import captures, capturing, rows_apart, stream_at
from ._norm import PendingNorm
from ._rates import Rates
from ._scaler import SCALER_ON_FUSED_BANK, scaled_passes, watch_scalers
from ._tables import Batch, Selection, Tables
from ._uncompiled import uncompiled
from .errors import EmbankError

# Below this many ids, the host time of a second stream is more than grouping them there would save.
_MIN_IDS_FOR_SIDE_STREAM = 1 << 16

trainers: "weakref.WeakValueDictionary[int, Trainer]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback
_backward_number = torch._C._current_graph_task_id
_NO_BACKWARD = -1

Arrivals = list[tuple[Flight, Tensor]]  # lookups, with their gradients


class _Pass:
    """One backward() call. Autograd owns it, so a pass that fails is dropped with its gradients."""

    __slots__ = ("__weakref__", "arrived", "number", "stream", "trainer")

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.number = _backward_number()
        self.arrived: Arrivals = []  # of a fused bank
        self.stream: int | None = None  # of any other: the last to add to the pending rows

    def move_to(self, stream: int) -> None:
        """Autograd runs each lookup on its forward's stream, but the pending rows take one user at a time."""
        previous, self.stream = self.stream, stream
        if previous is not None:
            device = self.trainer.tables.device
            torch.cuda.current_stream(device).wait_stream(stream_at(previous, device))

    @uncompiled  # or a backward() inside a compiled function would have this traced
    def finish(self) -> None:
        trainer = self.trainer
        tables = trainer.tables
        with tables.lock:
            trainer.open_pass = None
            stream = tables.current_stream()
            if self.stream is not None and self.stream != stream:
                self.move_to(stream)
            del self.trainer  # autograd's thread may hold this pass for a while after backward() returns
            if self.arrived:
                trainer.update(self.arrived, stream)
                self.arrived.clear()
            elif self.stream is not None:
                trainer.publish_norm(stream)
            else:
                return
            if tables.fault:
                tables.report()

    @uncompiled
    def finish_last(self) -> None:
        """Runs behind DistributedDataParallel's callback, which overwrites every parameter's gradient."""
        _queue_callback(self.finish)


class Trainer:
    """What a bank and its optimizer share. It refers to neither, so the tables are freed as soon as both are."""

    def __init__(self, tables: Tables, fused: bool) -> None:
        anchor = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=tables.device))
        groups = [
            {"params": [] if index else [anchor], "name": name, "lr": tables.table_state(index).lr}
            for index, name in enumerate(tables.names)
        ]
        self.__setstate__({"tables": tables, "fused": fused, "anchor": anchor, "groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        return {"tables": self.tables, "fused": self.fused, "anchor": self.anchor, "groups": self.rates.groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fused: bool = state["fused"]
        self.anchor: torch.nn.Parameter = state["anchor"]
        if self.fused:
            watch_scalers()
        number = next(_numbers)
        trainers[number] = self
        self.handle = torch.tensor(number, device="cpu")  # a tensor, so that all banks share one compiled graph
        self.rates = Rates(state["tables"], state["groups"])
        self.adopt(state["tables"])

    def adopt(self, tables: Tables) -> None:
        device = tables.device
        self.tables = tables
        self.rates.follow(tables)
        self.open_pass: weakref.ref[_Pass] | None = None
        self._like_output = torch.empty(0, dtype=tables.layout.output_dtype, device=device)
        self._side_stream = torch.cuda.Stream(device) if tables.on_gpu else None
        self._groups_aside = tables.on_gpu and tables.exact and not tables.sharded
        self._reserved_rows = self._pending_ids = 0
        self._pending = False
        self._graph_holds_pending_rows = False  # then replays add and apply gradients, unseen from here
        self._norm = PendingNorm(tables)
        self._factor = 1.0  # the true pending gradient is the engine's times this

    def prepare(self, batch: Batch, training: bool) -> Flight:
        flight = Flight(self.tables, batch.selection.features, *batch[1:], training, ahead=True)
        flight.prepare(self._side_stream)
        return flight

    def forward(
        self,
        selection: Selection,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        training: bool,
        flight: Flight | None = None,
    ) -> tuple[Tensor, Flight]:
        """`flight` is the batch's, if it was prepared."""
        tables = self.tables
        if flight is None:
            flight = Flight(tables, selection.features, indices, offsets, weights, training)
            if flight.index_count >= _MIN_IDS_FOR_SIDE_STREAM and training and self._groups_aside and not capturing():
                flight.prepare(self._side_stream)
        elif tables.on_gpu:
            flight.stream = tables.current_stream()
            flight.use_on(torch.cuda.current_stream(tables.device))
        if _backward_number() != _NO_BACKWARD:
            self._pass()  # a recomputation, whose nested backward must not end the pass
        return flight.forward(selection.pooled, selection.width, self._like_output), flight

    @uncompiled
    def backward(self, flight: Flight, gradient: Tensor, train: bool, differentiate_weights: bool) -> Tensor | None:
        """Takes one lookup's gradient. Returns that of the per-sample weights, if asked for."""
        if flight.engine is not self.tables:
            raise EmbankError("the bank was moved or converted between a forward and its backward")
        gradient = rows_apart(gradient.detach() if gradient.requires_grad else gradient)
        of_weights = None
        if differentiate_weights and flight.weights is not None:
            of_weights = torch.empty_like(flight.weights)
            flight.write_gradients(gradient, None, of_weights)
        if train:
            with self.tables.lock:
                self._take_gradient(flight, gradient)
        return of_weights

    def _take_gradient(self, flight: Flight, gradient: Tensor) -> None:
        this_pass = self._pass()
        try:
            if not self.fused:
                stream = self.tables.current_stream()
                if this_pass.stream is None:
                    this_pass.stream = stream
                    if self._pending:
                        self._follow_anchor()
                elif this_pass.stream != stream:
                    this_pass.move_to(stream)
                self._accumulate(flight, gradient if self._factor == 1 else gradient.double() / self._factor, stream)
            elif this_pass.number in scaled_passes:
                raise RuntimeError(SCALER_ON_FUSED_BANK)
            else:
                this_pass.arrived.append((flight, gradient))
        except BaseException:
            self.open_pass = None  # the traceback could keep it alive, and later passes would join it
            raise
        if self.open_pass is None:
            this_pass.finish()

    def _pass(self) -> _Pass:
        this_pass = None if self.open_pass is None else self.open_pass()
        if this_pass is None:
            this_pass = _Pass(self)
            self.open_pass = None
            if this_pass.number != _NO_BACKWARD:
                self.open_pass = weakref.ref(this_pass)
                _queue_callback(this_pass.finish if self.fused else this_pass.finish_last)
        return this_pass

    def publish_norm(self, stream: int) -> None:
        self._norm.publish(self._factor, self._graph_holds_pending_rows, stream)
        self.anchor.grad = self._norm.gradient

    def update(self, arrived: Arrivals, stream: int) -> None:
        for flight, _ in arrived:
            if flight.stream != stream:
                return self._update_across_streams(arrived, stream)
        return self._update(arrived, stream)

    def _update(self, arrived: Arrivals, stream: int) -> None:
        tables = self.tables
        self.rates.send()
        if len(arrived) > 1 and tables.exact and self._share_a_table([flight.features for flight, _ in arrived]):
            self._make_room(sum(self._most_rows(flight) for flight, _ in arrived), stream)
            for flight, gradient in arrived:
                tables.note(lib.embank_accumulate(flight.lookup.handle, flight.gradients(gradient), stream))
            tables.note(lib.embank_step(tables.handle, None, stream))
        else:
            for flight, gradient in arrived:
                if status := lib.embank_backward(flight.lookup.handle, flight.gradients(gradient), stream):
                    tables.note(status)

    def _update_across_streams(self, arrived: Arrivals, stream: int) -> None:
        device = self.tables.device
        current = torch.cuda.current_stream(device)
        others = [stream_at(other, device) for other in {flight.stream for flight, _ in arrived} - {stream}]
        for other in others:
            current.wait_stream(other)
        self._update(arrived, stream)
        for other in others:  # they own the lookups and the gradients' memory
            other.wait_stream(current)

    def _share_a_table(self, lookups: list[tuple[int, ...]]) -> bool:
        table_of = self.tables.layout.table_of
        used = [{table_of[feature] for feature in features} for features in lookups]
        return len(set().union(*used)) < sum(map(len, used))

    def _most_rows(self, flight: Flight) -> int:
        return flight.received_indices() if self.tables.sharded else flight.index_count

    def _make_room(self, ids: int, stream: int) -> None:
        in_graph = captures(stream)
        if 0 < ids <= self._reserved_rows and not in_graph:
            return
        needed = max(min(ids, self.tables.rows), 1)
        if needed > self._reserved_rows:
            if in_graph or self._graph_holds_pending_rows:
                raise EmbankError(
                    f"this step may need {needed} pending rows, but the {self._reserved_rows} reserved cannot grow "
                    "under a CUDA graph: call bank.reserve(rows) before the capture"
                )
            self.reserve(needed + needed // 2)
        self._graph_holds_pending_rows |= in_graph

    def reserve(self, rows: int) -> None:
        tables, rows = self.tables, min(rows, max(self.tables.rows, 1))
        with tables.lock:
            tables.allocate(lambda: lib.embank_reserve(tables.handle, rows))
            self._reserved_rows = max(self._reserved_rows, rows)

    def _accumulate(self, flight: Flight, gradient: Tensor, stream: int) -> None:
        ids = self._pending_ids + self._most_rows(flight)
        self._make_room(ids, stream)
        if status := lib.embank_accumulate(flight.lookup.handle, flight.gradients(gradient), stream):
            self.tables.note(status)
        self._pending, self._pending_ids = True, ids

    def _follow_anchor(self) -> None:
        """Does to the pending gradient what was done to the anchor's since the last backward."""
        if not self._pending:
            return
        gradient = self.anchor.grad
        if gradient is None:
            self.discard()
        elif self._norm.was_written(gradient) or (self._norm.gradient.handled and not self.tables.on_gpu):
            if capturing():
                raise EmbankError("a CUDA graph cannot scale or zero a pending gradient in place: use set_to_none=True")
            norm, scaled = self._norm.read(gradient)
            if scaled == 0 and norm != 0:
                self.discard()
            elif 0 < norm < float("inf"):
                self._factor = scaled / norm

    def has_pending_gradient(self) -> bool:
        self._follow_anchor()
        return self._pending

    def discard(self) -> None:
        if self._pending or (self._graph_holds_pending_rows and not self.fused):
            with self.tables.lock:
                self._forget_pending()
                self.tables.note(lib.embank_discard(self.tables.handle, self.tables.current_stream()))

    def _forget_pending(self) -> None:
        self._pending, self._pending_ids, self._factor = False, 0, 1.0

    def follow_checkpoint(self) -> None:
        """The engine has loaded one, with its rates and its seed."""
        self.tables.fetch_seed()
        self.rates.fetch()
        self.discard()
        self.anchor.grad = None

    def step(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Applies the pending gradient, times the factor between the anchor's gradient and the norm."""
        tables, gradient = self.tables, self.anchor.grad
        if gradient is None:
            self.discard()
            return
        stream = tables.current_stream()
        if captures(stream):
            self._make_room(1, stream)
        if not self._pending and not self._graph_holds_pending_rows:
            return
        options = None
        may_differ = self._norm.gradient.handled or self._graph_holds_pending_rows or self._factor != 1
        if may_differ or found_inf is not None or loss_scale is not None or self._norm.was_written(gradient):
            scale, skip = self._norm.scale_and_skip(gradient, loss_scale, found_inf)
            options = _abi.StepOptions.of(scale.data_ptr(), skip.data_ptr())
        with tables.lock:
            self.rates.send()
            self._forget_pending()
            status = lib.embank_step(tables.handle, options, stream)
            if status or tables.fault:
                tables.note(status)
                tables.report()
