"""Times a serving bank beside its peer on the same workloads and batches, in one run.

On a GPU the peer is FBGEMM's IntNBitTableBatchedEmbeddingBagsCodegen with its bounds check off, and both write f16.
On the CPU it is PyTorch's quantized operators, one call for each feature, and both write f32 on one thread.
Embank fills one output again and again, which spares it the page faults of a large new one; PyTorch's outputs are
small enough for malloc to reuse.

Writing the exports takes most of the time, so all are written first, several at once. At full size the first seven
standard workloads need 65 GB in `--folder`.
"""

import argparse
import dataclasses
import importlib
import itertools
import shutil
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from stopwatch import gpu_us, host_us_in_turns
from workload import BATCHES, Batch, Workload, load, make_batch

import embank
from embank.serving import ServingBank

Call = Callable[[int], Any]

CPU_IDS = 2_000_000  # in all of the batches that take turns, so that small ones do not stay in the caches
MOST_EXPORTS = 4
FBGEMM = "fbgemm_gpu.split_table_batched_embeddings_ops_inference"
LOOK_UP = {"int8": "embedding_bag_byte_rowwise_offsets", "int4": "embedding_bag_4bit_rowwise_offsets"}
MOST_ERROR = {"int8": 0.01, "int4": 0.15}  # against the exporting bank, as a share of the output's norm


class Exported(NamedTuple):
    workload: Workload
    dtype: str
    folder: Path
    batch: Batch
    output: torch.Tensor  # of the exporting bank, for that batch


def make_bank(workload: Workload, device: str) -> embank.EmbeddingBank:
    if any(feature.pooling != "sum" or feature.padding_idx is not None for feature in workload.features):
        raise SystemExit(f"{workload.name}: the peers are timed only on sums with no padding")
    tables = [
        embank.Table(f"t{t}", table.rows, table.dim, dtype="f16", init={"uniform": 1})
        for t, table in enumerate(workload.tables)
    ]
    features = [embank.Feature(f"f{f}", f"t{feature.table}") for f, feature in enumerate(workload.features)]
    return embank.EmbeddingBank(tables, features, device=device)


def resized(workload: Workload, size: int) -> Workload:
    return dataclasses.replace(workload, batch_size=size or workload.batch_size, index_dtype=torch.int32)


def export(workload: Workload, dtype: str, folder: Path, device: str) -> Exported:
    bank = make_bank(workload, device)
    bank.export(folder, dtype=dtype)
    batch = make_batch(resized(workload, 16), torch.Generator(device).manual_seed(1))
    with torch.no_grad():
        return Exported(workload, dtype, folder, batch, bank(*batch).float())


def open_checked(exported: Exported, device: str) -> ServingBank:
    served = ServingBank(exported.folder, device, output_dtype="f16" if device == "cuda" else "f32")
    error = (served(*exported.batch) - exported.output).norm() / exported.output.norm()
    if not error <= MOST_ERROR[exported.dtype]:
        raise SystemExit(f"{exported.workload.name}: the {exported.dtype} export differs from its bank by {error:.3f}")
    return served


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
    look_up = getattr(torch.ops.quantized, LOOK_UP[dtype]).default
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


def compare(exported: Exported, served: ServingBank, sizes: list[int]) -> list[float]:
    """Prints a row for each batch size, and returns the speed-ups."""
    workload, dtype, device, ratios = exported.workload, exported.dtype, served.device.partition(":")[0], []
    peer = fbgemm_peer(workload, dtype) if device == "cuda" else pytorch_peer(workload, dtype, exported.folder)
    for sized in (resized(workload, size) for size in sizes):
        batches = draw_batches(sized, device)
        ratio, times = compare_batches(served, peer(batches), batches)
        print(f"{workload.name:12} {dtype} {sized.batch_size:6} {times} {ratio:9.2f}", flush=True)
        ratios.append(ratio)
    return ratios


def bank_bytes(workload: Workload) -> int:
    return 2 * sum(table.rows * table.dim for table in workload.tables)


def export_all(folder: Path, options: argparse.Namespace) -> list[Exported]:
    """Each export has a bank of its own. The largest start first, as many at once as the device has room for."""
    workloads = [load(path, options.max_rows) for path in options.configs]
    wanted = list(itertools.product(workloads, options.dtypes))
    room = 0.9 * torch.cuda.mem_get_info()[0] if options.device == "cuda" else 0
    jobs: dict[int, Future[Exported]] = {}
    running: dict[Future[Exported], int] = {}  # with the bytes of each one's bank
    with ThreadPoolExecutor(MOST_EXPORTS) as pool:
        for i in sorted(range(len(wanted)), key=lambda i: -bank_bytes(wanted[i][0])):
            while running and sum(running.values()) + bank_bytes(wanted[i][0]) > room:
                for job in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[job]
            jobs[i] = pool.submit(export, *wanted[i], folder / str(i), options.device)
            running[jobs[i]] = bank_bytes(wanted[i][0])
    return [jobs[i].result() for i in sorted(jobs)]


def compare_all(exports: list[Exported], options: argparse.Namespace) -> None:
    torch.cuda.empty_cache()
    results = []
    with ThreadPoolExecutor() as pool:
        banks = list(pool.map(lambda exported: open_checked(exported, options.device), exports))
        if options.device == "cuda":  # it has copied the rows, and removing this much takes seconds
            pool.map(shutil.rmtree, [exported.folder for exported in exports])
        for exported, served in zip(exports, banks, strict=True):
            with served:
                results.append(compare(exported, served, options.batch_sizes))
    for size, ratios in zip(options.batch_sizes, zip(*results, strict=True), strict=True):
        mean = statistics.geometric_mean(ratios)
        print(f"Geometric mean, {exports[0].dtype}, batches of {size or 'the standard size'}: {mean:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path, metavar="CONFIG.json")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtypes", nargs="+", choices=list(LOOK_UP), default=list(LOOK_UP))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[0, 64], help="0 is the workload's own")
    parser.add_argument("--max-rows", type=int, help="shrink larger tables to this many rows")
    parser.add_argument("--folder", help="where the exports go for a while; by default the temporary folder")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    titles = ["Embank us", "FBGEMM us"] if on_gpu else ["Embank us", "p99", "PyTorch us", "p99"]
    print(f"Device: {torch.cuda.get_device_name() if on_gpu else 'cpu, one thread'}")
    print(f"{'workload':12} type {'batch':>6}", *(f"{title:>10}" for title in titles), f"{'speed-up':>9}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, ThreadPoolExecutor(1) as background:
        exporting = background.submit(export_all, Path(folder), options)
        if on_gpu:
            importlib.import_module(FBGEMM)  # which takes seconds
        exports = exporting.result()
        torch.set_num_threads(1)  # only now, because an export would obey it too
        for dtype in options.dtypes:
            compare_all([exported for exported in exports if exported.dtype == dtype], options)


if __name__ == "__main__":
    main()
