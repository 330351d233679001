"""Host time of a training step through EmbeddingBank, beside its floor: the C calls plus an empty autograd.Function.

The batch is small, so that a GPU keeps up with the host.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import embank
from embank import _abi
from embank._flight import Flight

TABLES, ROWS, DIM, BATCH = 26, 1000, 16, 8
STEPS_PER_ROUND = 100


class Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, output: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def make_steps(device: str, fused: bool) -> dict[str, Callable[[], None]]:
    tables = [embank.Table(f"t{number}", ROWS, DIM) for number in range(TABLES)]
    bank = embank.EmbeddingBank(tables, optimizer=embank.RowwiseAdagrad(), device=device, fused=fused)
    indices = torch.randint(ROWS, (TABLES * BATCH,), device=device)
    offsets = torch.arange(TABLES * BATCH + 1, device=device)
    output, gradient = torch.randn(2, BATCH, TABLES * DIM, device=device)
    anchor, norm = torch.zeros(1, device=device, requires_grad=True), torch.zeros(1, device=device)
    bank.reserve(len(indices))
    lib, engine = _abi.lib, bank._trainer.tables
    flight = Flight(engine, tuple(range(TABLES)), indices, offsets, None, True)
    matrix, request, stream = _abi.Matrix.of(output.data_ptr()), flight.gradients(gradient), engine.current_stream()
    batch = flight.lookup.batch

    def c_calls() -> None:
        _abi.check(lib.embank_forward(flight.lookup.handle, batch, matrix, stream))
        if fused:
            _abi.check(lib.embank_backward(flight.lookup.handle, request, stream))
        else:
            _abi.check(lib.embank_accumulate(flight.lookup.handle, request, stream))
            _abi.check(lib.embank_pending_norm(engine.handle, norm.data_ptr(), stream))
            _abi.check(lib.embank_step(engine.handle, None, stream))

    def floor() -> None:
        c_calls()
        Empty.apply(anchor, output).backward(gradient)

    def step() -> None:
        bank(indices, offsets).backward(gradient)
        if not fused:
            bank.optimizer.step()
            bank.optimizer.zero_grad()

    return {"C calls": c_calls, "C calls + empty Function": floor, "EmbeddingBank": step}


def host_microseconds(step: Callable[[], None], device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(STEPS_PER_ROUND):
        step()
    return (time.perf_counter() - started) / STEPS_PER_ROUND * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    device = arguments.device
    print(torch.cuda.get_device_name() if device == "cuda" else "cpu", f"with PyTorch {torch.__version__}")
    for fused in True, False:
        steps = make_steps(device, fused)
        rounds = [[host_microseconds(step, device) for step in steps.values()] for _ in range(arguments.rounds)]
        medians = dict(zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        medians["Overhead"] = medians["EmbeddingBank"] - medians["C calls + empty Function"]
        print(f"fused={fused}")
        for name, median in medians.items():
            print(f"  {name:26} {median:7.1f} µs a step")


if __name__ == "__main__":
    main()
