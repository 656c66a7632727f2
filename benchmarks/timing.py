"""Measure several ways of doing one job, interleaved, so that a noisy machine treats them alike."""

import importlib
import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Cost(NamedTuple):
    """Imports count for the peak of memory, but not for the time or for what the job ``adds``."""

    seconds: float
    mebibytes: float
    adds: float
    result: Any


def median_seconds(ways, rounds, calls=1):
    """``ways`` maps names to functions. Each is run once before the clock starts."""
    taken = {name: [] for name in ways}
    for way in ways.values():
        way()
    for _ in range(rounds):
        for name, way in ways.items():
            start = time.perf_counter()
            for _ in range(calls):
                way()
            taken[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in taken.items()}


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(func, *arguments):
    with new_process() as process:
        return process.submit(func, *arguments).result()


def median_costs(jobs, rounds):
    """Each job is (modules to import, function, *arguments), and each run has a new process."""
    runs = [[in_new_process(_cost, *job) for job in jobs.values()] for _ in range(rounds)]
    return {
        name: Cost(*map(statistics.median, list(zip(*costs, strict=True))[:3]), costs[-1].result)
        for name, costs in zip(jobs, zip(*runs, strict=True), strict=True)
    }


def _cost(modules, func, *arguments):
    for module in modules:
        importlib.import_module(module)
    os.sync()  # so that no run pays for the writes of the one before
    before, start = _peak_mebibytes(), time.perf_counter()
    result = func(*arguments)
    return Cost(time.perf_counter() - start, _peak_mebibytes(), _peak_mebibytes() - before, result)


def _peak_mebibytes():
    # On Linux, ru_maxrss includes what the parent had before it started this program.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
