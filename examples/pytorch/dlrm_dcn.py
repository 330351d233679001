"""MLPerf's DLRM-DCNv2 on made-up batches, timed with Embank's tables and with FBGEMM's.

Run it with python for one device, or with torchrun to shard the tables. The dense part runs under bf16 autocast, and is
compiled. On one GPU the whole step is a CUDA graph. The largest tables are cut to 4 million rows, so that they fit.
"""

import argparse
import importlib
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import embank

ROWS = [
    *(4_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 4_000_000, 3_067_956, 405_282, 10),
    *(2209, 11938, 155, 4, 976, 14, 4_000_000, 4_000_000, 4_000_000, 590_152, 12973, 108, 36),
]
BAG_LENGTHS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
DENSE, DIM, CROSS_LAYERS, CROSS_RANK, RATE = 13, 128, 3, 512, 0.004
SKEW = 1.05  # the nth most frequent id comes with a probability that falls as n to this power
BATCHES = 8


class Batch(NamedTuple):
    dense: Tensor
    ids: Tensor
    offsets: Tensor
    labels: Tensor


def perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))


class DensePart(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = DIM * (1 + len(ROWS))
        self.bottom = perceptron(DENSE, 512, 256, DIM)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, CROSS_RANK, bias=False), nn.Linear(CROSS_RANK, width))
            for _ in range(CROSS_LAYERS)
        )
        self.top = nn.Sequential(perceptron(width, 1024, 1024, 512, 256), nn.Linear(256, 1))

    def forward(self, dense: Tensor, pooled: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(dense.device.type, torch.bfloat16):
            crossed = first = torch.cat([self.bottom(dense), pooled], 1)
            for cross in self.crosses:
                crossed = first * cross(crossed) + crossed
            return nn.functional.binary_cross_entropy_with_logits(self.top(crossed).squeeze(1).float(), labels)


class Model(nn.Module):
    def __init__(self, tables: nn.Module, dense: nn.Module) -> None:
        super().__init__()
        self.tables, self.dense = tables, dense

    def forward(self, batch: Batch) -> Any:
        return self.dense(batch.dense, self.tables(batch.ids, batch.offsets), batch.labels)


def embank_tables(rows: list[int], device: torch.device) -> nn.Module:
    return embank.EmbeddingBank(
        [embank.Table(f"t{number}", count, DIM) for number, count in enumerate(rows)],
        [embank.Feature(f"t{n}", f"t{n}", expected_bag_length=length) for n, length in enumerate(BAG_LENGTHS)],
        optimizer=embank.Adagrad(lr=RATE),
        output_dtype=torch.bfloat16,
        device=device,
        process_group=dist.group.WORLD,  # None without torchrun
    )


def fbgemm_tables(rows: list[int], device: torch.device) -> nn.Module:
    fbgemm = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    tables: Any = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(count, DIM, fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA) for count in rows],
        optimizer=fbgemm.OptimType.EXACT_ADAGRAD,
        learning_rate=RATE,
        output_dtype=fbgemm.SparseType.BF16,
        device=device,
    )
    for weight in tables.split_embedding_weights():
        weight.uniform_(-(len(weight) ** -0.5), len(weight) ** -0.5)
    return tables  # type: ignore[no-any-return]


def make_batch(rows: list[int], size: int, device: torch.device) -> Batch:
    """The label follows the first dense value, so that there is something to learn."""
    ids = []
    for count, length in zip(rows, BAG_LENGTHS, strict=True):
        share, power = torch.rand(size * length, dtype=torch.float64, device=device), 1 - SKEW
        ranks = (share * ((count + 1) ** power - 1) + 1).pow(1 / power).long() - 1
        ids.append(ranks * 2654435761 % count)  # a prime, which scatters the frequent ids over the table
    lengths = torch.tensor(BAG_LENGTHS, device=device).repeat_interleave(size)
    offsets, dense = nn.functional.pad(lengths.cumsum(0), (1, 0)), torch.randn(size, DENSE, device=device)
    return Batch(dense, torch.cat(ids), offsets, (dense[:, 0] > 0).float())


def as_graph(step: Callable[[Batch], Tensor], example: Batch) -> Callable[[Batch], Tensor]:
    """A graph reads the same tensors at each replay, so each batch is copied into those."""
    fixed, side, graph = Batch(*(part.clone() for part in example)), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(fixed)
    with torch.cuda.graph(graph):
        loss = step(fixed)

    def replay(batch: Batch) -> Tensor:
        for target, source in zip(fixed, batch, strict=True):
            target.copy_(source)
        graph.replay()
        return loss

    replay.step = step  # type: ignore[attr-defined]  # the graph points into the model, which only this keeps alive
    return replay


def adagrad(weights: list[Tensor], gradients: list[Any], sums: list[Tensor]) -> None:
    """Compiled, this is one pass over the dense model. On a GPU, torch.optim.Adagrad makes several."""
    for weight, gradient, total in zip(weights, gradients, sums, strict=True):
        total += gradient * gradient
        weight -= RATE * gradient / total.sqrt()


def make_step(tables: nn.Module, device: torch.device, compiles: bool) -> Callable[[Batch], Tensor]:
    torch.manual_seed(0)
    dense = DensePart().to(device)
    parameters = list(dense.parameters())
    sums = [torch.full_like(parameter, 1e-6) for parameter in parameters]
    update = torch.compile(adagrad) if compiles else adagrad
    if compiles:
        dense.compile()
    model: nn.Module = Model(tables, dense)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)

    def step(batch: Batch) -> Tensor:
        loss: Tensor = model(batch)
        loss.backward()  # updates the tables
        update([parameter.data for parameter in parameters], [parameter.grad for parameter in parameters], sums)
        model.zero_grad()
        return loss.detach()

    return step


def seconds_and_loss(step: Callable[[Batch], Tensor], batches: list[Batch], steps: int) -> tuple[float, float]:
    """The time of one step, and the last loss, whose reading waits for the device."""
    started = time.perf_counter()
    for batch in itertools.islice(itertools.cycle(batches), steps):
        loss = step(batch)
    last_loss = loss.item()
    return (time.perf_counter() - started) / steps, last_loss


def seconds_in_the_bank(step: Callable[[Batch], Tensor], batches: list[Batch]) -> float:
    """For how long in one step at least one of Embank's kernels is running. Some of them run side by side."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_and_loss(step, batches, 2 * BATCHES)
    spans = sorted((each.time_range.start, each.time_range.end) for each in profile.events() if "eb::" in each.name)
    microseconds = covered_until = 0.0
    for start, end in spans:
        microseconds += max(0.0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return microseconds / 1e6 / (2 * BATCHES)


def main() -> None:
    makers = {"embank": embank_tables, "fbgemm": fbgemm_tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=makers, default=["embank"], help="FBGEMM needs one GPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=int, default=6912, help="of each rank")
    parser.add_argument("--max-rows", type=int, default=max(ROWS))
    parser.add_argument("--steps", type=int, default=40, help="in each of five rounds")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--profile", action="store_true", help="also print the time of the bank's kernels on a GPU")
    options = parser.parse_args()
    device, is_sharded = torch.device(options.device), "RANK" in os.environ
    if "fbgemm" in options.tables and (is_sharded or device.type == "cpu"):
        parser.error("FBGEMM is timed only on one GPU")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if is_sharded:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_sharded else (0, 1)

    torch.manual_seed(rank)
    rows = [min(count, options.max_rows) for count in ROWS]
    batches = [make_batch(rows, options.batch_size, device) for _ in range(BATCHES)]
    for name in options.tables:
        step = make_step(makers[name](rows, device), device, not options.no_compile)
        if device.type == "cuda" and not is_sharded:
            step = as_graph(step, batches[0])
        times, losses = zip(*(seconds_and_loss(step, batches, options.steps) for _ in range(5)), strict=True)
        seconds = statistics.median(times)
        if rank == 0:
            speed = f"{ranks * options.batch_size / seconds:,.0f} samples a second, {seconds * 1e6:,.0f} µs a step"
            print(f"{name}: {speed}; loss from {losses[0]:.4f} to {losses[-1]:.4f}", flush=True)
        if options.profile and name == "embank" and device.type == "cuda":
            print(f"its kernels on rank {rank}: {seconds_in_the_bank(step, batches) * 1e6:,.0f} µs a step", flush=True)
        del step
    if is_sharded:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
