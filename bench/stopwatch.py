"""Times a peer's calls, each on the next of the batches in rotation."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from workload import BATCHES

GPU_SAMPLES = 3
GPU_SAMPLE_US = 60_000
CYCLES_PER_US = 2000
MAX_SPIN_CYCLES = 60_000_000
CPU_SAMPLES = 3 * BATCHES
CPU_SECONDS = 1.0


class Times(NamedTuple):
    forward_us: float
    step_us: float


class Latency(NamedTuple):
    median_us: float
    p99_us: float


class Unsupported(Exception):
    """The peer cannot run this workload."""


def gpu_sample(call: Callable[[int], object], batches: range, spin_cycles: int) -> float:
    """A spinning kernel holds the stream while the host queues the calls, so that only the GPU's time counts."""
    events = [torch.Event("cuda", enable_timing=True) for _ in range(2)]
    torch.cuda.synchronize()
    torch.cuda._sleep(spin_cycles)  # type: ignore[no-untyped-call]
    events[0].record()
    for batch in batches:
        call(batch)
    events[1].record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) * 1e3 / len(batches)


def gpu_us(call: Callable[[int], object]) -> float:
    """The warm-up shows how long a call takes with the host's part: slow calls get fewer batches and a longer spin."""
    call(0)
    batches = range(max(1, min(BATCHES, int(GPU_SAMPLE_US / gpu_sample(call, range(1), 0)))))
    round_us = gpu_sample(call, batches, 0) * len(batches)
    spin_cycles = min(MAX_SPIN_CYCLES, int((2 * round_us + 1000) * CYCLES_PER_US))
    return statistics.median(gpu_sample(call, batches, spin_cycles) for _ in range(GPU_SAMPLES))


def cpu_us(call: Callable[[int], object]) -> float:
    """Some peers take seconds a step, so slow calls get fewer samples."""
    call(0)
    seconds: list[float] = []
    while len(seconds) < CPU_SAMPLES and sum(seconds) < CPU_SECONDS:
        start = time.perf_counter()
        call((len(seconds) + 1) % BATCHES)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def host_us_in_turns(calls: list[Callable[[int], object]], batches: int) -> list[Latency]:
    """The calls take turns, a pass over the batches each, so that a change in the machine's speed meets them all. The
    first passes only warm up."""
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + CPU_SECONDS
    while len(samples[0]) < batches + 6 or time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            for i in range(batches):
                start = time.perf_counter()
                call(i)
                times.append((time.perf_counter() - start) * 1e6)
    ordered = [sorted(times[batches:]) for times in samples]
    return [Latency(statistics.median(times), times[len(times) * 99 // 100]) for times in ordered]


def time_calls(forward: Callable[[int], object], step: Callable[[int], object], device: torch.device) -> Times:
    """The median time of one call of each."""
    median_us = gpu_us if device.type == "cuda" else cpu_us
    return Times(median_us(forward), median_us(step))
