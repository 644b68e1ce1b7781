"""Compares contenders on a noisy machine: interleaved rounds, a median ratio, and a control."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Contender = Callable[[], object]

# On some processors TensorFlow's default allocator keeps no statistics.
COUNTING_MEMORY = {"TF_CPU_ALLOCATOR_USE_BFC": "true"}


@dataclasses.dataclass
class Comparison:
    """Median seconds for each call, and median ratios of the times within one round."""

    ours: float
    theirs: float
    ratio: float
    control: float  # `theirs` against itself: how far from 1 noise alone takes a ratio.


class Seconds(float):
    """What a contender returns if it has timed itself."""


def seconds(contender: Contender) -> float:
    start = time.perf_counter()
    result = contender()
    return result if isinstance(result, Seconds) else time.perf_counter() - start


def compare(ours: Contender, theirs: Contender, *, rounds: int = 21) -> Comparison:
    """Calls `ours`, `theirs` and `theirs` again in rotating order, after a call each to warm up."""
    contenders = [ours, theirs, theirs]
    ours(), theirs()
    times = [[0.0] * 3 for _ in range(rounds)]
    for number, row in enumerate(times):
        for turn in range(3):
            index = (turn + number) % 3
            row[index] = seconds(contenders[index])
    return Comparison(
        statistics.median(a for a, _, _ in times),
        statistics.median(b for _, b, _ in times),
        statistics.median(a / b for a, b, _ in times),
        statistics.median(c / b for _, b, c in times),
    )


TIME_COLUMNS = ("Ours", "Against", "Ours, ms", "Theirs, ms", "Ratio", "Control", "Target")


def time_row(
    ours: str, against: str, found: Comparison, target: float | None, *, steps: int = 1
) -> tuple[str, ...]:
    """A row under `TIME_COLUMNS`, for calls of `steps` steps. `target` is the highest ratio."""
    times = (f"{1000 * seconds / steps:.3g}" for seconds in (found.ours, found.theirs))
    ratios = f"{found.ratio:.3g}", f"{found.control:.2f}"
    return ours, against, *times, *ratios, verdict(found.ratio, target)


def rows_from(module: str, part: str, **environment: str) -> list[Any]:
    """What `python -m <module> <part>` prints as JSON, for a part that needs its own process."""
    command = [sys.executable, "-m", module, part]
    return json.loads(subprocess.check_output(command, env={**os.environ, **environment}))


def verdict(ratio: float, target: float | None) -> str:
    return "" if target is None else f"{target:.3g}: {'met' if ratio <= target else '**missed**'}"


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as soon as it is known."""
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
