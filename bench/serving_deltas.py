"""Times a serving bank's lookups after many deltas, beside a bank that has taken none.

One bank takes delta after delta, each of random rows. After the first, the second, the fourth and so on, the two
banks look the same random ids up in turns, so that a change in the machine's speed meets both. Each bank has files of
its own, or the CPU's caches would favour the rows that both still share.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from stopwatch import gpu_us, host_us_in_turns
from workload import BATCHES

import embank
from embank.serving import ServingBank

BAGS, BAG_LENGTH = 4096, 20


def lookups_us(banks: list[ServingBank], rows: int, device: str) -> list[float]:
    ids = torch.randint(rows, (BATCHES, BAGS * BAG_LENGTH), device=device).unbind()
    offsets = torch.arange(BAGS + 1, device=device) * BAG_LENGTH
    out = banks[0](ids[0], offsets)

    def look_up_in(bank: ServingBank) -> Callable[[int], object]:
        return lambda i: bank(ids[i], offsets, out=out, wait=False)

    calls = [look_up_in(bank) for bank in banks]
    if device == "cuda":
        return [gpu_us(call) for call in calls]
    return [latency.median_us for latency in host_us_in_turns(calls, BATCHES)]


def run(options: argparse.Namespace, folder: Path) -> None:
    table = embank.Table("t", options.rows, options.dim, dtype="f16", init={"uniform": 1})
    bank = embank.EmbeddingBank([table], device=options.device, track_changes=True)
    bank.export(folder / "full", dtype=options.dtype)
    bank.export(folder / "other", dtype=options.dtype)
    fresh, changed = (ServingBank(folder / name, options.device) for name in ("full", "other"))
    seconds, next_report = [], 1
    for number in range(1, options.deltas + 1):
        rows = torch.randint(options.rows, (options.changed,), device=options.device)
        bank.weight("t")[rows] = torch.rand(len(rows), options.dim, dtype=torch.float16, device=options.device)
        bank.export(folder / "delta", changes=True)
        start = time.perf_counter()
        changed.apply(folder / "delta")
        seconds.append(time.perf_counter() - start)
        shutil.rmtree(folder / "delta")
        if number in (next_report, options.deltas):
            fresh_us, changed_us = lookups_us([fresh, changed], options.rows, options.device)
            megabytes = changed.table("t").private_bytes / 1e6
            figures = fresh_us, changed_us, statistics.median(seconds) * 1e6, max(seconds) * 1e6, megabytes
            print(f"{number:6}", *(f"{figure:10.1f}" for figure in figures), flush=True)
            seconds, next_report = [], next_report * 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--deltas", type=int, default=1000)
    parser.add_argument("--changed", type=int, default=100, help="rows in each delta")
    parser.add_argument("--folder", help="where the exports go for a while; by default the temporary folder")
    options = parser.parse_args()
    print(f"Device: {torch.cuda.get_device_name() if options.device == 'cuda' else 'cpu, one thread'}")
    print("deltas", *(f"{title:>10}" for title in ("fresh us", "changed us", "apply us", "slowest us", "private MB")))
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        run(options, Path(folder))


if __name__ == "__main__":
    main()
