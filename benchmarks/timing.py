"""Timing contenders side by side. Only their ratios within one run mean anything."""

import random
import statistics
import subprocess
import time


def race(contenders, rounds=5):
    """The median of each contender's seconds, over rounds in shuffled order.

    A contender is a function. If it returns a float, that is its own measure of the part that counts.
    """
    order = random.Random(0)
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            started = time.perf_counter()
            own = contenders[name]()
            seconds[name].append(own if isinstance(own, float) else time.perf_counter() - started)
    return {name: statistics.median(values) for name, values in seconds.items()}


def command(*arguments, check=True, **options):
    """A contender that runs a whole command."""
    return lambda: subprocess.run(list(map(str, arguments)), check=check, capture_output=True, **options)


def print_ratios(title, seconds, peer):
    print(f"{title} (time against {peer})")
    for name, value in seconds.items():
        print(f"  {name:<44}{value:9.3f} s{value / seconds[peer]:8.3f}", flush=True)
