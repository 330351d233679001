"""The gradient that waits in the engine for a step, and the anchor's gradient, which stands for it.

After each backward() the anchor's gradient is set to the norm of the pending rows. From then on one rule holds: the
true gradient is the pending rows times the anchor's gradient over that norm. A cleared gradient discards the rows, and
a norm of zero gives a factor of 1.
"""

import math

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from . import _abi
from ._abi import lib
from ._flight import Flight, gradients
from ._memory import captures, capturing
from ._private import version_of
from ._tables import Tables
from .errors import EmbankError

_PERTURBED = (
    "perturbing a bank's anchor, as sharpness-aware minimization does, moves none of its tables: leave the anchor out "
    "to perturb the dense parameters alone, or build the model from bank.to_modules()"
)


def _local(gradient: Tensor) -> Tensor:
    """Under FSDP the one element lies on one rank."""
    return gradient.to_local() if hasattr(gradient, "to_local") else gradient


def _whole(gradient: Tensor) -> Tensor:
    return gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient


class PendingGradient:
    """`gradient` is the tensor that the anchor is given. Hold the engine's lock, and treat tensors as plain."""

    def __init__(self, tables: Tables, gradient: Tensor) -> None:
        self._tables, self.gradient = tables, gradient
        self.exists = False
        self._norm = torch.zeros(1, dtype=torch.float32, device=tables.device)  # of the engine's rows
        self._factor = 1.0  # the true gradient is the engine's rows times this
        self._version = -1  # of `gradient`, when it was last set to the norm
        self._unscaled: Tensor | None = None  # whether a GradScaler has unscaled `gradient`
        self._reserved_rows = self._ids = 0
        self._held_by_graph = False  # then replays add and apply gradients, unseen from here
        self._stepped_by_dense_optimizer = False
        self._last_added = False  # the last write to the anchor added to it, where an optimizer would subtract
        self._writes_since_lookup = 0  # to the anchor
        self._may_be_perturbed = False  # a lookup has followed a lone addition to the anchor, and no write since
        self.read_by_element = False  # `gradient` was last measured by something other than its 2-norm
        self.multiples = WeakTensorKeyDictionary()  # of `gradient`, each with its count of writes when it was made

    def reserve(self, rows: int) -> None:
        tables, rows = self._tables, min(rows, max(self._tables.rows, 1))
        tables.allocate(lambda: lib.embank_reserve(tables.handle, rows))
        self._reserved_rows = max(self._reserved_rows, rows)

    def _make_room(self, ids: int, stream: int) -> None:
        in_graph, needed = captures(stream), max(min(ids, self._tables.rows), 1)
        if needed > self._reserved_rows:
            if in_graph or self._held_by_graph:
                raise EmbankError(
                    f"this step may need {needed} pending rows, but the {self._reserved_rows} reserved cannot grow "
                    "under a CUDA graph: call bank.reserve(rows) before the capture"
                )
            self.reserve(needed + needed // 2)
        self._held_by_graph |= in_graph

    def add(self, arrived: list[tuple[Flight, Tensor]], stream: int) -> None:
        tables = self._tables
        if self._factor != 1 and tables.clamps_gradients:
            raise EmbankError(
                "a bank with max_gradient cannot add to a gradient that has been scaled or clipped: do that only "
                "after the step's last backward()"
            )
        ids = self._ids + sum(each.received_indices() if tables.sharded else each.index_count for each, _ in arrived)
        self._make_room(ids, stream)
        self.exists, self._ids = True, ids
        for flight, gradient in arrived:
            unscaled = gradient if self._factor == 1 else gradient.double() / self._factor
            tables.note(lib.embank_accumulate(flight.lookup.handle, gradients(unscaled), stream))

    def publish_norm(self, stream: int) -> None:
        self._tables.note(lib.embank_pending_norm(self._tables.handle, self._norm.data_ptr(), stream))
        _local(self.gradient).copy_(self._norm if self._factor == 1 else self._norm * self._factor)
        if self._unscaled is not None:
            self._unscaled.zero_()
        self._version, self.read_by_element = version_of(self.gradient), False
        self._forget_multiples()

    def _may_have_changed(self, gradient: Tensor) -> bool:
        """On the CPU, NumPy can write to it unseen."""
        return gradient is not self.gradient or version_of(gradient) != self._version or not self._tables.on_gpu

    def follow(self, gradient: Tensor | None) -> None:
        """Does to the pending rows what was done to the anchor's gradient, before more are added."""
        if not self.exists:
            return
        if gradient is None:
            self.discard()
        elif self._may_have_changed(gradient):
            if capturing():
                raise EmbankError("a CUDA graph cannot scale or zero a pending gradient in place: use set_to_none=True")
            norm, scaled = self._norm.item(), _whole(gradient).item()
            if scaled == 0 and norm != 0:
                self.discard()
            elif 0 < norm < math.inf:
                self._factor = scaled / norm

    def unscale(self, inverse_scale: Tensor) -> None:
        """A dense optimizer may hold the anchor too, and a GradScaler unscales once for each. Only the first counts."""
        if self._unscaled is None:
            self._unscaled = torch.zeros(1, dtype=torch.bool, device=self._tables.device)
        inverse_scale = inverse_scale.to(self._tables.device)
        _local(self.gradient).mul_(torch.where(self._unscaled, 1.0, inverse_scale))
        self._unscaled |= inverse_scale != 1
        self.note_write()

    def step(self, gradient: Tensor | None, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Applies the pending rows by the rule above. The factor is worked out on the device, so nothing waits."""
        stream = self._tables.current_stream()
        if gradient is None:
            self.discard()
            return
        if captures(stream):
            self._make_room(1, stream)
        if not (self.exists or self._held_by_graph):
            return
        if loss_scale is not None:
            if gradient is not self.gradient:  # DDP has put one of its own there
                gradient = self.gradient.copy_(gradient)
            self.unscale(loss_scale.double().reciprocal().float())
        options = None
        if self._may_have_changed(gradient) or self._factor != 1 or self._held_by_graph or found_inf is not None:
            scaled = _whole(gradient.detach())
            scale = (scaled / self._norm).nan_to_num_(1.0, 1.0, 1.0)
            skip = torch.logical_and(scaled == 0, self._norm, out=torch.empty_like(scale))
            if found_inf is not None:
                skip += found_inf.to(skip.device)
            options = _abi.StepOptions.of(scale.data_ptr(), skip.data_ptr())
        self.apply(options, stream)

    def apply(self, options: object, stream: int) -> None:
        status = lib.embank_step(self._tables.handle, options, stream)
        self._forget()
        self._tables.note(status)

    def discard(self) -> None:
        if self.exists or self._held_by_graph:
            status = lib.embank_discard(self._tables.handle, self._tables.current_stream())
            self._forget()
            self._tables.note(status)

    def _forget(self) -> None:
        self._factor, self._ids, self._stepped_by_dense_optimizer, self.exists = 1.0, 0, False, False
        self._forget_multiples()

    def _forget_multiples(self) -> None:
        """They stand for rows that are no longer the pending ones."""
        if self.multiples:
            self.multiples.clear()

    def note_write(self) -> None:
        """For writes that PyTorch does not count: a foreach operator's to a DTensor, and those of NCCL."""
        self._version = -1

    def note_lookup(self) -> None:
        if self._writes_since_lookup:
            self._may_be_perturbed = self._last_added and self._writes_since_lookup == 1
            self._writes_since_lookup = 0

    def note_dense_step(self, adds: bool, subtracts: bool) -> None:
        """A fused bank has no gradient left to watch, so there a perturbation shows only when it is taken back.

        A step that is written by hand may add and subtract too, but with no lookup between the two.
        """
        takes_back = subtracts and self._may_be_perturbed
        self._last_added, self._may_be_perturbed = adds, False
        self._writes_since_lookup += 1
        if takes_back:
            raise EmbankError(_PERTURBED)
        self._stepped_by_dense_optimizer = self.exists

    def check_perturbation(self) -> None:
        """Before a gradient is cleared or added to. If it moved the parameters uphill, the tables were meant too."""
        if self._last_added and self._stepped_by_dense_optimizer:
            self._last_added = self._stepped_by_dense_optimizer = False
            raise EmbankError(_PERTURBED)

    def check_clearing(self) -> None:
        """The anchor's gradient is about to be cleared."""
        self.check_perturbation()
        if self._stepped_by_dense_optimizer:
            self._stepped_by_dense_optimizer = False
            raise EmbankError(
                "a dense optimizer has stepped this bank's anchor, which does not train the tables, and their gradient "
                "is being cleared unused: call bank.optimizer.step() before zero_grad(), or use "
                "embank.JointOptimizer(dense_optimizer, bank.optimizer) as your one optimizer"
            )
