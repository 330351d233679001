"""A bank's step: its lookups, and their gradients, applied at the end of backward() or at the optimizer's step."""

import functools
import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

from ._abi import lib
from ._admissions import Admissions
from ._agreement import DdpWatch, exchange_ids
from ._anchor import NOT_SHARDED, Anchor, AnchorGradient, guarded
from ._flight import Batch, Flight, gradients
from ._lookup_order import LookupOrder
from ._lookups import Purpose
from ._memory import capturing, rows_apart, wait_for
from ._passes import Pass, Passes
from ._pending import PendingGradient
from ._private import (
    NO_BACKWARD,
    after_backward,
    as_plain_tensors,
    backward_number,
    in_reentrant_checkpoint,
    is_recomputing,
    running_ddp,
)
from ._rates import Rates
from ._scaler import SCALER_ON_FUSED_BANK, scaled_passes, watch_scalers
from ._signals import signals_deferred
from ._tables import Tables
from .errors import EmbankError

trainers: "weakref.WeakValueDictionary[int, Trainer]" = weakref.WeakValueDictionary()

Arrivals = list[tuple[Flight, Tensor]]  # lookups, with their gradients


class Trainer:
    """What a bank and its optimizer share. It refers to neither, so the tables are freed as soon as both are.

    `anchor` is the bank's parameter. Lookups hang on `leaf` in autograd's graph, which is the same tensor unless FSDP
    has replaced the parameter. Pickles name this class.
    """

    def __init__(self, tables: Tables, fused: bool, draws_seeds: bool) -> None:
        anchor = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=tables.device))
        groups = [
            {"params": [] if index else [anchor], "name": name, "lr": tables.table_state(index).lr}
            for index, name in enumerate(tables.names)
        ]
        state = {"tables": tables, "fused": fused, "anchor": anchor, "groups": groups, "draws_seeds": draws_seeds}
        self.__setstate__(state)

    def __getstate__(self) -> dict[str, Any]:
        kept = "tables", "fused", "anchor", "draws_seeds", "frozen_by_modules"
        return {"groups": self.rates.groups, **{name: getattr(self, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fused: bool = state["fused"]
        self.draws_seeds: bool = state.get("draws_seeds", False)  # the user gave none
        self.frozen_by_modules: set[int] = state.get("frozen_by_modules", set())  # these follow requires_grad_
        self.in_eval_mode = False
        self.asked_for_gradient = 0  # by the user's hooks on the anchor, and by running calls of torch.autograd.grad
        if self.fused or state["tables"].clamps_gradients:
            watch_scalers()
        number = secrets.randbits(63)  # so a graph that another process has saved finds no bank
        trainers[number] = self
        self.handle = torch.tensor(number, device="cpu")  # a tensor, so that all banks share one compiled graph
        self._passes, self._ddp_watch = Passes(), DdpWatch()

        anchor = state["anchor"]
        requires_grad = anchor.requires_grad
        anchor.requires_grad_().register_post_accumulate_grad_hook(self._passes.arm)
        self.anchor = self.leaf = guarded(anchor.requires_grad_(requires_grad), Anchor, self)
        self._gradient_kind: type[AnchorGradient] = AnchorGradient
        self.under_fsdp, self._ranks_of_model = False, 1
        self.rates = Rates(state["tables"], state["groups"])
        self.adopt(state["tables"])

    def adopt(self, tables: Tables) -> None:
        self.tables = tables
        self.rates.follow(tables)
        self.admissions, self._order = Admissions(tables), LookupOrder(tables)
        tables.wants_gradients = functools.partial(getattr, self.anchor, "requires_grad")
        self._side_stream = torch.cuda.Stream(tables.device) if tables.on_gpu else None
        # The tables that gradients have reached since the last step(), and some that a fused bank has updated twice.
        self._updated: frozenset[int] = frozenset()
        self._updated_again: frozenset[int] = frozenset()
        with torch.inference_mode(False):  # a bank that is made or moved for an evaluation may train later
            self.pending = PendingGradient(tables, guarded(torch.zeros_like(self.anchor), self._gradient_kind, self))

    def adopt_fsdp_anchor(self, anchor: Any) -> None:
        """The new parameter takes no gradient from autograd, so FSDP leaves the one that it is given alone."""
        from ._fsdp import ShardedAnchor, ShardedAnchorGradient

        self.anchor, self._gradient_kind = guarded(anchor, ShardedAnchor, self), ShardedAnchorGradient
        self.under_fsdp, self._ranks_of_model = True, anchor.device_mesh.size()
        self.rates.groups[0]["params"] = [anchor]
        self.leaf.requires_grad = True
        self.adopt(self.tables)

    def thaw(self) -> None:
        while self.frozen_by_modules:
            self.tables.freeze(self.frozen_by_modules.pop(), False)

    def prepare(self, batch: Batch, training: bool) -> Flight:
        flight = Flight(self.tables, Purpose(batch.selection.features, training, None), *batch[1:])
        exchange_ids(self.tables, flight.prepare, self._side_stream)
        return flight

    def forward(
        self, batch: Batch, training: bool, flight: Flight | None = None, *, again: bool = False
    ) -> tuple[Tensor, Flight]:
        """`flight` is the batch's, if it was prepared. `again` says that the batch has had a training forward."""
        tables, (features, pooled, width, raw_rows), stream = self.tables, batch.selection, self.tables.current_stream()
        with tables.lock:
            self.pending.note_lookup()
            if (ddp := running_ddp()) is not None:
                trains = training and any(tables.trains(tables.table_of[feature]) for feature in features)
                self._ddp_watch.check(ddp, tables, self.anchor, trains)
            this_pass, is_repeat = None, False
            if backward_number() != NO_BACKWARD:
                reentrant = not (again or is_recomputing())
                this_pass = self._passes.of_recomputation(self._deliver, reentrant)
                is_repeat = bool(tables.keyed) and training and not reentrant
            counts = bool(tables.keyed) and training and not is_repeat and tables.wants_gradients()
            if this_pass is not None and self._order.matters and not again:
                read = {tables.table_of[feature] for feature in features}
                if counts:
                    self._order.check_late_count(read - tables.frozen, this_pass)
                elif not reentrant or in_reentrant_checkpoint():
                    self._order.check_repeat(read, training, reentrant, this_pass)
            if flight is not None and flight.has_its_lookup():
                if flight.stream != stream:
                    flight.stream = stream
                    flight.use_on(torch.cuda.current_stream(tables.device))
                output = flight.forward(pooled, width, tables.output_dtype, counts)
            else:
                flight = Flight(tables, Purpose(features, training, stream, raw_rows), *batch[1:])
                arguments = pooled, width, tables.output_dtype, counts
                output = (
                    exchange_ids(tables, flight.forward, *arguments) if tables.sharded else flight.forward(*arguments)
                )
            if tables.renormalized and not raw_rows:
                tables.note_change(flight.lookup.tables & tables.renormalized)
            if training and flight.weights is not None:
                flight.table_versions = tables.versions(flight.lookup.tables)
            flight.in_eval_mode, flight.is_repeat = self.in_eval_mode, is_repeat
            if counts and self.admissions.tables:
                self.admissions.note_lookup(flight.lookup.tables - tables.frozen)
            if self._order.matters:
                self._order.note(flight.lookup.tables - tables.frozen if counts else frozenset(), this_pass)
            if this_pass is not None:
                flight.recomputed_in = weakref.ref(this_pass)
        return output, flight

    def backward(self, flight: Flight, gradient: Tensor, train: bool, differentiate_weights: bool) -> Tensor | None:
        """Takes one lookup's gradient. Returns that of the per-sample weights, if asked for."""
        tables = self.tables
        if flight.engine is not tables:
            raise EmbankError("the bank was moved or converted between a forward and its backward")
        gradient = rows_apart(gradient.detach() if gradient.requires_grad else gradient)
        of_weights = None
        with tables.lock:
            if self.admissions.tables:
                if flight.is_repeat:
                    self.admissions.check_repeat(flight.lookup.tables, has_first_flight=False)
                self.admissions.note_backward(flight.lookup.tables)
            if differentiate_weights and flight.weights is not None:
                if flight.table_versions != tables.versions(flight.lookup.tables):
                    raise RuntimeError(
                        "one of the variables needed for gradient computation has been modified by an inplace "
                        "operation: a bank's table has changed since the lookup whose per_sample_weights need it"
                    )
                of_weights = torch.empty_like(flight.weights)
                flight.write_gradients(gradient, None, of_weights)
            if train:
                if self.pending.exists:  # before autograd adds its zero to the anchor's gradient
                    self.pending.check_perturbation()
                    with as_plain_tensors():
                        self.pending.follow(self.anchor.grad)
                self._passes.current(flight.recomputed_in, self._deliver).arrived.append((flight, gradient))
        return of_weights

    def _deliver(self, this_pass: Pass) -> None:
        """At the end of a backward() that has reached the anchor."""
        tables, arrived = self.tables, this_pass.arrived
        # The forwards' streams own the lookups and the gradients' memory.
        reached, stream, others = arrived[0][0].lookup.tables, tables.current_stream(), set()
        for flight, _ in arrived:
            if flight.lookup.tables is not reached:
                reached |= flight.lookup.tables
            if flight.stream != stream:
                others.add(flight.stream)
        trained = reached - tables.frozen if tables.frozen else reached
        if trained:
            self._check_pass(this_pass)
        elif not capturing():  # a graph's replays would train a table that thaws later
            return
        with tables.lock, as_plain_tensors():
            for other in others:
                wait_for(other, stream, tables.device)
            if self.fused:
                self._update(arrived, reached, trained, stream)
            else:
                with signals_deferred():
                    self._updated |= trained
                    self.pending.add(arrived, stream)
                    self.pending.publish_norm(stream)
            self.anchor.grad = self.pending.gradient
            for other in others:
                wait_for(stream, other, tables.device)
        if tables.fault is not None:
            if self.fused:
                self._updated = frozenset()  # the caller may well go on to the next batch with no step()
            after_backward(tables.report)  # once the model's other banks have had their gradients too

    def _check_pass(self, this_pass: Pass) -> None:
        tables = self.tables
        if self._ranks_of_model > (1 if tables.ranks is None else tables.ranks.size):
            raise EmbankError(NOT_SHARDED)
        if this_pass.number in scaled_passes:
            if self.fused:
                raise EmbankError(SCALER_ON_FUSED_BANK)
            if tables.clamps_gradients:
                raise EmbankError(
                    "max_gradient would clamp a gradient that a GradScaler has scaled, and hide its overflows: "
                    "leave max_gradient out, and use clip_grad_norm_"
                )
        for flight, _ in this_pass.arrived:
            if self.fused and flight.in_eval_mode and not flight.lookup.tables <= tables.frozen:
                raise EmbankError(
                    "backward() would train a fused EmbeddingBank that is in eval() mode: call train() or freeze(), "
                    "take gradients with torch.autograd.grad, or make the bank with fused=False"
                )

    def _update(self, arrived: Arrivals, reached: frozenset[int], trained: frozenset[int], stream: int) -> None:
        tables = self.tables
        self.rates.send()
        tables.note_change(trained)
        if not self._updated_again:
            self._updated_again, self._updated = self._updated & trained, self._updated | trained
        if len(arrived) == 1:
            tables.note(lib.embank_backward(arrived[0][0].lookup.handle, gradients(arrived[0][1]), stream))
            return
        with signals_deferred():
            if tables.exact and len(reached) < sum(len(flight.lookup.tables) for flight, _ in arrived):
                self.pending.add(arrived, stream)  # a table that several lookups share gets one update
                self.pending.apply(None, stream)
            else:
                for flight, gradient in arrived:
                    tables.note(lib.embank_backward(flight.lookup.handle, gradients(gradient), stream))

    def step(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        tables = self.tables
        if self.fused:
            repeated, self._updated, self._updated_again = self._updated_again, frozenset(), frozenset()
            if repeated:
                raise EmbankError(
                    f"each backward() since the last step() has updated table {tables.names[min(repeated)]!r} on its "
                    "own, as a fused EmbeddingBank does: to add gradients up for one step, make it with fused=False"
                )
            return
        with tables.lock, as_plain_tensors():
            self.rates.send()
            tables.note_change(self._updated)
            self._updated = frozenset()
            self.pending.step(self.anchor.grad, loss_scale, found_inf)
            tables.report()

    def reserve(self, rows: int) -> None:
        with self.tables.lock:
            self.pending.reserve(rows)

    def has_pending_gradient(self) -> bool:
        with self.tables.lock, as_plain_tensors():
            self.pending.follow(self.anchor.grad)
        return self.pending.exists

    def clear_gradient(self, set_to_none: bool = True) -> None:
        with self.tables.lock, as_plain_tensors():
            if not self.fused:
                self.pending.discard()
            if set_to_none:
                self.anchor.grad = None
            elif self.anchor.grad is not None:
                self.anchor.grad.detach().zero_()

    def start_afresh(self) -> None:
        """The engine has loaded or reset its tables."""
        self.clear_gradient()
        self._updated = self._updated_again = frozenset()
