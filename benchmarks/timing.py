"""Time several implementations of a task in turns, so that machine noise affects all equally."""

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
    """The cost of a job. ``mebibytes`` is its peak memory, including imports.

    ``seconds`` and ``adds`` (the MiB by which the job raises that peak) exclude imports.
    """

    seconds: float
    mebibytes: float
    adds: float
    result: Any


def median_seconds(ways, rounds, calls=1):
    """Return the median time of each function in ``ways``, by name, after one warm-up call."""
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
    """Return the median `Cost` of each job, by name. Every run uses a new process.

    A job is a tuple of (modules to import, function, *arguments).
    """
    runs = [[in_new_process(_cost, *job) for job in jobs.values()] for _ in range(rounds)]
    return {
        name: Cost(*map(statistics.median, list(zip(*costs, strict=True))[:3]), costs[-1].result)
        for name, costs in zip(jobs, zip(*runs, strict=True), strict=True)
    }


def _cost(modules, func, *arguments):
    for module in modules:
        importlib.import_module(module)
    os.sync()  # Flush the previous run's writes, so that they do not slow this run.
    before, start = _peak_mebibytes(), time.perf_counter()
    result = func(*arguments)
    return Cost(time.perf_counter() - start, _peak_mebibytes(), _peak_mebibytes() - before, result)


def _peak_mebibytes():
    # On Linux, ru_maxrss includes the parent's memory from before it started this process.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
