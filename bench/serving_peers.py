"""Times a serving bank beside its peer on the same workloads and batches, in one run.

On a GPU the peer is FBGEMM's IntNBitTableBatchedEmbeddingBagsCodegen with its bounds check off, and both write f16.
On the CPU it is PyTorch's quantized operators, one call for each feature, and both write f32 on one thread.
Embank fills one output again and again, which spares it the page faults of a large new one; PyTorch's outputs are
small enough for malloc to reuse.

At full size the exports of the first seven standard workloads take 65 GB, in `--folder` and again on a GPU.
"""

import argparse
import dataclasses
import importlib
import statistics
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import repeated_export
import torch
from safetensors.torch import load_file
from stopwatch import gpu_us, host_us_in_turns
from workload import BATCHES, Batch, Workload, load, make_batch

from embank.serving import ServingBank

Call = Callable[[int], Any]

CPU_IDS = 2_000_000  # in all of the batches that take turns, so that small ones do not stay in the caches
FBGEMM = "fbgemm_gpu.split_table_batched_embeddings_ops_inference"
# The size of a write decides the size of the system's cached pages, so the CPU's are as large as an export's own.
WRITE_BYTES = {"cpu": 1 << 19, "cuda": 1 << 26}


class Served(NamedTuple):
    workload: Workload
    dtype: str
    folder: Path
    bank: ServingBank


def resized(workload: Workload, size: int) -> Workload:
    return dataclasses.replace(workload, batch_size=size or workload.batch_size, index_dtype=torch.int32)


def elements(workload: Workload) -> int:
    return sum(table.rows * table.dim for table in workload.tables)


def export(workload: Workload, dtype: str, parent: Path, device: str) -> Path:
    if any(feature.pooling != "sum" or feature.padding_idx is not None for feature in workload.features):
        raise SystemExit(f"{workload.name}: the peers are timed only on sums with no padding")
    shapes = zlib.crc32(repr((workload.tables, workload.features)).encode())
    folder = parent / f"{workload.name}-{dtype}-{device}-{shapes:08x}"
    if not (folder / "manifest.json").exists():
        repeated_export.write(workload, dtype, folder, WRITE_BYTES[device])
    return folder


def serve(workload: Workload, dtype: str, parent: Path, device: str) -> Served:
    folder = export(workload, dtype, parent, device)
    return Served(
        workload, dtype, folder, ServingBank(folder, device, output_dtype="f16" if device == "cuda" else "f32")
    )


def check(served: Served) -> None:
    batch = make_batch(resized(served.workload, 16), torch.Generator().manual_seed(1))
    ids, offsets, weights = (None if part is None else part.to(served.bank.device) for part in batch)
    output = served.bank(ids, offsets, weights)
    wanted = repeated_export.expected_output(served.workload, served.dtype, batch)
    torch.testing.assert_close(output.cpu().float(), wanted, rtol=2e-3, atol=1e-3)


def draw_batches(workload: Workload, device: str) -> list[Batch]:
    """On the CPU, one large batch is drawn and cut into many, because that is much quicker than drawing each."""
    rng = torch.Generator(device).manual_seed(0)
    if device == "cuda":
        return [make_batch(workload, rng) for _ in range(BATCHES)]
    size, features = workload.batch_size, len(workload.features)
    count = max(2, min(512, CPU_IDS // max(1, len(make_batch(workload, rng).indices))))
    whole = make_batch(dataclasses.replace(workload, batch_size=size * count), rng)
    lengths = whole.offsets.diff()
    owners = (torch.arange(len(lengths)) // size % count).repeat_interleave(lengths)
    parts = owners.argsort(stable=True).split(owners.bincount(minlength=count).tolist())
    offsets = torch.nn.functional.pad(
        lengths.view(features, count, size).transpose(0, 1).flatten(1).cumsum(1), (1, 0)
    ).int()
    return [
        Batch(whole.indices[part], offsets[i], None if whole.weights is None else whole.weights[part])
        for i, part in enumerate(parts)
    ]


def fbgemm_peer(workload: Workload, dtype: str) -> Callable[[list[Batch]], Call]:
    """Its rows are random bytes, since they do not matter to its time."""
    fbgemm = importlib.import_module(FBGEMM)
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            ("", t.rows, t.dim, fbgemm.SparseType[dtype.upper()], fbgemm.EmbeddingLocation.DEVICE)
            for t in workload.tables
        ],
        feature_table_map=[feature.table for feature in workload.features],
        output_dtype=fbgemm.SparseType.FP16,
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
        device=torch.device("cuda", torch.cuda.current_device()),
    )
    module.initialize_weights()
    module.weights_dev.random_(0, 60)  # as the high byte of an f16 scale, these are all finite
    return lambda batches: lambda i: module(*batches[i])


def pytorch_peer(workload: Workload, dtype: str, export: Path) -> Callable[[list[Batch]], Call]:
    """It reads copies of the exported rows. Batches are split by feature beforehand, and outputs are not joined."""
    look_up = getattr(torch.ops.quantized, f"{repeated_export.OPERATORS[dtype]}_rowwise_offsets").default
    stored = {name: rows for file in export.glob("*.safetensors") for name, rows in load_file(file).items()}
    packed = [stored[f"t{t}.weight"].clone() for t in range(len(workload.tables))]

    def arguments(batch: Batch) -> list[tuple[Any, ...]]:
        size, listed = (len(batch.offsets) - 1) // len(workload.features), []
        for f, feature in enumerate(workload.features):
            offsets = batch.offsets[f * size : (f + 1) * size + 1]
            span = slice(int(offsets[0]), int(offsets[-1]))
            weights = None if batch.weights is None else batch.weights[span]
            listed.append(
                (packed[feature.table], batch.indices[span], offsets - span.start, False, 0, False, weights, None, True)
            )
        return listed

    def on(batches: list[Batch]) -> Call:
        split = [arguments(batch) for batch in batches]
        return lambda i: [look_up(*feature) for feature in split[i]]

    return on


def compare_batches(served: ServingBank, peer: Call, batches: list[Batch]) -> tuple[float, str]:
    """The peer's time over Embank's, and the times as text."""
    out = served(*batches[0])

    def ours(i: int) -> object:
        return served(*batches[i], out=out, wait=False)

    if served.device != "cpu":
        own_us, peer_us = gpu_us(ours), gpu_us(peer)
        return peer_us / own_us, f"{own_us:10.1f} {peer_us:10.1f}"
    torch.testing.assert_close(ours(0), torch.cat(peer(0), 1), rtol=1e-4, atol=1e-3)
    own, other = host_us_in_turns([ours, peer], len(batches))
    return other.median_us / own.median_us, " ".join(f"{us:10.1f}" for us in (*own, *other))


def compare(served: Served, batches: dict[int, list[Batch]]) -> dict[tuple[str, int], float]:
    """Prints a row for each batch size, and returns the speed-ups. It closes the bank, to make room for later peers."""
    workload, dtype, folder, bank = served
    check(served)
    peer = pytorch_peer(workload, dtype, folder) if bank.device == "cpu" else fbgemm_peer(workload, dtype)
    ratios = {}
    with bank:
        for size, drawn in batches.items():
            ratio, times = compare_batches(bank, peer(drawn), drawn)
            print(f"{workload.name:12} {dtype} {size or workload.batch_size:6} {times} {ratio:9.2f}", flush=True)
            ratios[dtype, size] = ratio
    return ratios


def compare_all(parent: Path, options: argparse.Namespace) -> None:
    """Writing and opening take most of the time, so they all run at once. The smallest workload is timed first."""
    workloads = sorted((load(path, options.max_rows) for path in dict.fromkeys(options.configs)), key=elements)
    with ThreadPoolExecutor(len(workloads) * len(options.dtypes)) as pool:
        jobs = [[pool.submit(serve, w, dtype, parent, options.device) for dtype in options.dtypes] for w in workloads]
        if options.device == "cuda":
            importlib.import_module(FBGEMM)  # which takes seconds
    torch.set_num_threads(1)
    results = []
    for workload, of_workload in zip(workloads, jobs, strict=True):
        batches = {size: draw_batches(resized(workload, size), options.device) for size in options.batch_sizes}
        results.append({key: ratio for job in of_workload for key, ratio in compare(job.result(), batches).items()})
    for dtype, size in results[0]:
        mean = statistics.geometric_mean(result[dtype, size] for result in results)
        print(f"Geometric mean, {dtype}, batches of {size or 'the standard size'}: {mean:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path, metavar="CONFIG.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtypes", nargs="+", choices=list(repeated_export.OPERATORS), default=["int8", "int4"])
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[0, 64], help="0 is the workload's own")
    parser.add_argument("--max-rows", type=int, help="shrink larger tables to this many rows")
    parser.add_argument("--folder", type=Path, help="keeps the exports for later runs; by default they are temporary")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    titles = ["Embank us", "FBGEMM us"] if on_gpu else ["Embank us", "p99", "PyTorch us", "p99"]
    print(f"Device: {torch.cuda.get_device_name() if on_gpu else 'cpu, one thread'}")
    print(f"{'workload':12} type {'batch':>6}", *(f"{title:>10}" for title in titles), f"{'speed-up':>9}")
    with tempfile.TemporaryDirectory() as temporary:
        compare_all(options.folder or Path(temporary), options)


if __name__ == "__main__":
    main()
