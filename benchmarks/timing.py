"""Time several ways of doing one job, interleaved, so that a noisy machine treats them alike."""

import statistics
import time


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
