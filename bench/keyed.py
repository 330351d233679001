"""Checks what keyed tables cost, against the same workloads with ordinary tables.

With known ids a step may take 1.3 times as long on a GPU. With a tenth of each batch's distinct ids new, in full tables
that evict, it may take twice as long. On the CPU both limits are twice. Neither the pattern of the ids nor a long
history of eviction may slow it.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

Report = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
NOISE = 1.05  # the limit for steps that should take the same time
MOST_BYTES_A_ROW = 48
NEW_SHARE = 0.1
# Batches that are large beside their tables, so that a hundred turnovers take only a thousand steps.
AGING = {"tables": [{"name": "t", "count": 16, "rows": 80_000, "dim": 64}], "bench": {"batch_size": 8192}}


def measure(options: argparse.Namespace, paths: list[Path], *flags: str) -> list[Report]:
    """One run takes many workloads, because starting on a GPU takes longer than timing one."""
    command = [options.bench, *paths, "--json", "--step-only", "--repeats", str(options.repeats), *flags]
    command += ["--device", options.device] if options.device else []
    command += ["--max-rows", str(options.max_rows)] if options.max_rows else []
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(run.stderr)
    whole = json.loads(run.stdout)
    return [{**report, "device": whole["device"]} for report in whole.get("workloads", [whole])]


def new_share(report: Report) -> float:
    return float(report["keys"]["admitted"] / report["distinct_rows"])


def with_new_ids(options: argparse.Namespace, paths: list[Path], policy: str) -> Iterator[Report]:
    """An evicted id that returns is new to its table too. Where many do, fewer of the others are asked for."""
    flags = ["--keyed", "random", "--evict", policy, "--new-ids"]
    for path, report in zip(paths, measure(options, paths, *flags, str(NEW_SHARE)), strict=True):
        if new_share(report) > 1.25 * NEW_SHARE:
            yield from measure(options, [path], *flags, str(1.1 * NEW_SHARE * NEW_SHARE / new_share(report)))
        else:
            yield report


def judge(case: str, keyed: Report, baseline: Report, limit: float) -> bool:
    keys, ratio = keyed["keys"], keyed["step_us"] / baseline["step_us"]
    bytes_a_row = keys["bytes"] / keys["capacity"]
    holds: bool = ratio <= limit and bytes_a_row <= MOST_BYTES_A_ROW
    print(
        f"{keyed['name']:10} {case:14} {keyed['step_us']:11.1f} {baseline['step_us']:11.1f} {ratio:6.2f} {limit:5} "
        f"{new_share(keyed):9.3f} {keys['ever_evicted'] / keys['capacity']:9.1f} "
        f"{bytes_a_row:7.1f}{'' if holds else '  MISSED'}",
        flush=True,
    )
    return holds


def judge_workloads(options: argparse.Namespace) -> Iterator[bool]:
    paths = [ROOT / f"config/bench/{name}.json" for name in options.workloads]
    ordinary = measure(options, paths)
    known_limit = 2 if ordinary[0]["device"] == "cpu" else 1.3
    print(f"Device: {ordinary[0]['device']}")
    print(f"{'':25} {'step us':>11} {'against':>11} {'ratio':>6} limit new share turnovers B a row")

    def judge_each(case: str, reports: Iterable[Report], limit: float) -> Iterator[bool]:
        return (judge(case, *pair, limit) for pair in zip(reports, ordinary, strict=True))

    known = measure(options, paths, "--keyed", "random")
    yield from judge_each("known", known, known_limit)
    for policy in "lru", "lfu":
        counting = measure(options, paths, "--keyed", "random", "--evict", policy)
        yield from judge_each(f"known, {policy}", counting, known_limit)
        yield from judge_each(f"new ids, {policy}", with_new_ids(options, paths, policy), 2)
    for pattern in "counting", "high-bits":
        yield judge(pattern, measure(options, paths[-1:], "--keyed", pattern)[0], known[-1], NOISE)


def judge_age(options: argparse.Namespace) -> bool:
    with TemporaryDirectory() as folder:
        path, flags = Path(folder, "aging.json"), ["--keyed", "random", "--evict", "lru"]
        path.write_text(json.dumps(AGING))
        [new], [old] = measure(options, [path], *flags), measure(options, [path], *flags, "--turnovers", "100")
    return judge("long eviction", old, new, NOISE)


def main() -> int:
    """Exit status: 0 if every limit holds, 1 if one is missed or a run fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=["sequence", "skewed", "adam"],
        help="of config/bench/; the last also compares the patterns of ids",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--max-rows", type=int, help="shrink larger tables to this many rows")
    parser.add_argument("--repeats", type=int, default=3, help="embank-bench's timed rounds; default: 3")
    parser.add_argument("--bench", type=Path, default=ROOT / "build/bin/embank-bench", help="the embank-bench program")
    options = parser.parse_args()
    return 0 if all([*judge_workloads(options), judge_age(options)]) else 1


if __name__ == "__main__":
    sys.exit(main())
