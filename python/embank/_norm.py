"""The pending gradient's norm: published as the anchor's gradient, and read back for what was done to it."""

import torch
from torch import Tensor

from ._abi import lib
from ._anchor import AnchorGradient
from ._tables import Tables

_as_plain_tensors = torch._C.DisableTorchFunctionSubclass


class PendingNorm:
    """While nothing touches `gradient`, as in a plain loop, this runs no operator of PyTorch's."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        with torch.inference_mode(False):  # a bank that is made or moved for an evaluation may train later
            self.gradient = AnchorGradient.zero(tables.device)
            with _as_plain_tensors():
                self._alias = self.gradient.detach()  # has its memory and its version, but not its slow methods
            self._norm = torch.zeros(1, dtype=torch.float32, device=tables.device)  # of the engine's pending rows
        self._norm_is_current = True
        self._version = self._alias._version

    def publish(self, factor: float, in_graph: bool, stream: int) -> None:
        """`factor` is what the engine's pending rows are yet to be multiplied by."""
        gradient = self.gradient
        # Measuring again later is a collective call, which one rank could not make alone.
        if gradient.handled or factor != 1 or in_graph or self._tables.sharded:
            self._measure(self._norm, stream)
            with _as_plain_tensors():
                torch.mul(self._norm, factor, out=gradient)
                gradient.unscaled.zero_()
        else:
            self._measure(self._alias, stream)
        self._version = self._alias._version

    def _measure(self, into: Tensor, stream: int) -> None:
        """Hold the lock."""
        tables = self._tables
        if status := lib.embank_pending_norm(tables.handle, into.data_ptr(), stream):
            tables.note(status)
        self._norm_is_current = into is self._norm

    def _unchanged_norm(self) -> Tensor:
        if not self._norm_is_current:
            with self._tables.lock:
                self._measure(self._norm, self._tables.current_stream())
        return self._norm

    def was_written(self, gradient: Tensor) -> bool:
        """As far as PyTorch has counted, since `publish`."""
        return gradient is not self.gradient or self._alias._version != self._version

    def read(self, gradient: Tensor) -> tuple[float, float]:
        """The norm of the engine's rows, and what the anchor's gradient has become. Waits for the device."""
        with _as_plain_tensors():
            return self._unchanged_norm().item(), gradient.item()

    def scale_and_skip(
        self, gradient: Tensor, loss_scale: Tensor | None, found_inf: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The options of embank_step, worked out on the device."""
        device = self._tables.device
        if loss_scale is not None:
            if gradient is not self.gradient:
                gradient = self.gradient.copy_(gradient)
            self.gradient.unscale(loss_scale.to(device).double().reciprocal().float())
        with _as_plain_tensors():
            scale = torch.nan_to_num(gradient / self._unchanged_norm(), nan=1.0, posinf=1.0, neginf=1.0)
            skip = (scale == 0).float()
            if found_inf is not None:
                skip += found_inf.to(device)
        return scale, skip
