"""A batch in flight, from its forward until its backward is over."""

import weakref
from ctypes import pointer, sizeof
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _abi
from ._abi import lib
from ._dtypes import CODES
from ._engine import Engine
from ._layout import Selection
from ._lookups import Purpose
from ._memory import addressable, row_stride
from ._private import version_of

_UNREAD_ADDRESS = 256


class Batch(NamedTuple):
    """Feature-major CSR, with its dtypes, devices and shapes checked."""

    selection: Selection
    indices: Tensor
    offsets: Tensor
    weights: Tensor | None


class Flight:
    """Borrows a lookup for as long as it lives, and holds the tensors that the lookup points at."""

    # What a forward notes for its backward: the stand-ins of embank.nn the first, and a bank the rest.
    addresses: list[int]
    in_eval_mode = False
    is_repeat = False  # of an earlier training forward on keyed tables
    table_versions: list[int] | None = None
    recomputed_in: "weakref.ref[Any] | None" = None

    def __init__(
        self, engine: Engine, purpose: Purpose, indices: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> None:
        self.engine, self.features = engine, purpose.features
        self.stream = engine.current_stream() if purpose.stream is None else purpose.stream
        self.indices, self.offsets = addressable(indices), addressable(offsets)
        self.weights = None if weights is None else addressable(weights.detach())
        self.batch_size = (offsets.numel() - 1) // len(self.features)
        self.index_count = indices.numel()
        with engine.lock:
            self.lookup = engine.lookups.idle(engine, purpose, self.batch_size, self.index_count)
            self.lookup.lend(self)
            self.generation = self.lookup.generation

    def has_its_lookup(self) -> bool:
        return self.lookup.generation == self.generation

    def _batch(self) -> Any:
        indices, offsets, weights = self.indices, self.offsets, self.weights
        return _abi.Batch.of(
            self.batch_size,
            self.index_count,
            indices.data_ptr(),
            offsets.data_ptr(),
            None if weights is None else _address_of_weights(weights),
            CODES[indices.dtype],
            CODES[offsets.dtype],
            0 if weights is None else CODES[weights.dtype],
        )

    def prepare(self, side: torch.cuda.Stream | None) -> None:
        """Does the work that needs only the ids, on a side stream if this is a GPU."""
        if side is not None:
            self.use_on(side)
            side.wait_stream(torch.cuda.current_stream(self.engine.device))
        with self.engine.lock:
            stream = None if side is None else side.cuda_stream
            status = self.engine.with_memory(lambda: lib.embank_prepare(self.lookup.handle, self._batch(), stream))
            self.engine.note(status)

    def use_on(self, stream: torch.cuda.Stream) -> None:
        """Keeps the batch's memory from being reused while `stream` may read it."""
        self.indices, self.offsets = _kept_for(stream, self.indices), _kept_for(stream, self.offsets)
        self.weights = None if self.weights is None else _kept_for(stream, self.weights)

    def versions(self) -> list[int]:
        try:
            return [
                version_of(self.indices),
                version_of(self.offsets),
                0 if self.weights is None else version_of(self.weights),
            ]
        except RuntimeError as error:
            raise RuntimeError("a batch made in inference mode cannot train a bank: clone its tensors") from error

    def received_indices(self) -> int:
        """Of a sharded lookup: the ids that all ranks sent to this one."""
        info = _abi.LookupInfo.of()
        _abi.check(lib.embank_lookup_describe(self.lookup.handle, info))
        return int(info.received_indices)

    def forward(self, pooled: bool, width: int, dtype: torch.dtype, counts: bool = False) -> Tensor:
        """With `counts`, keyed tables count the batch's ids, and may admit them."""
        engine, batch = self.engine, self._batch()
        batch.recomputed, batch.backward_follows = not counts, True  # a lookup that does not train ignores the hint
        output = self.indices.new_empty((self.batch_size if pooled else self.index_count, width), dtype=dtype)
        matrix = _abi.Matrix.of(output.data_ptr(), 0, CODES[dtype])
        with engine.lock:
            if counts:
                known = engine.id_counts and engine.id_counts.of(self.offsets, len(self.features))
                engine.allocate(lambda: lib.embank_make_room(self.lookup.handle, batch, known, self.stream))
            status = engine.with_memory(lambda: lib.embank_forward(self.lookup.handle, batch, matrix, self.stream))
            if status != _abi.OK or engine.fault is not None:
                engine.note(status)
                if status == _abi.BAD_BATCH:
                    engine.explain(self.features, self.offsets)
                engine.report()
        return output

    def write_gradients(self, gradient: Tensor, of_table: Tensor | None, of_weights: Tensor | None) -> None:
        """Fills in the dense gradient of the first table and that of the per-sample weights. Updates nothing."""
        output = _abi.GradientOutput.of(None, 0, sizeof(_abi.TableGradient))
        if of_table is not None:
            output.tables = pointer(_abi.TableGradient.of(0, of_table.data_ptr(), 0, CODES[of_table.dtype]))
            output.table_count = 1
        with self.engine.lock:
            request = gradients(gradient, of_weights)
            self.engine.note(lib.embank_gradient(self.lookup.handle, request, output, self.engine.current_stream()))


def gradients(of_output: Tensor, of_weights: Tensor | None = None) -> Any:
    """An embank_gradients, for a matrix that `rows_apart` has passed."""
    weights = None if of_weights is None else _address_of_weights(of_weights)
    return _abi.Gradients.of(of_output.data_ptr(), row_stride(of_output), CODES[of_output.dtype], weights)


def _address_of_weights(weights: Tensor) -> int:
    """Never null, even with no ids: that would tell the other ranks that this one has no weights."""
    return weights.data_ptr() or _UNREAD_ADDRESS


def _kept_for(stream: torch.cuda.Stream, tensor: Tensor) -> Tensor:
    """PyTorch can hold back only its own memory, so a tensor over another library's is copied."""
    owned = tensor if tensor.untyped_storage().resizable() else tensor.clone()
    owned.record_stream(stream)
    return owned


def attach(flight: Flight | None, ticket: Tensor) -> Tensor:
    """A ticket carries a flight from a forward to its backward. Autograd frees it with the other saved tensors."""
    ticket.untyped_storage().embank_flight = flight  # type: ignore[attr-defined]
    return ticket


def redeem(ticket: Tensor) -> Flight | None:
    """The ticket's flight. None if the forward must be made again, as when the ticket is a copy."""
    flight: Flight | None = getattr(ticket.untyped_storage(), "embank_flight", None)
    return flight if flight is not None and flight.lookup.generation == flight.generation else None
