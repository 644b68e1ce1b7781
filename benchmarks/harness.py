"""Compares contenders on a noisy machine: interleaved rounds, a median ratio, and a control."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Contender = Callable[[], object]
Part = Callable[[], Iterable[Sequence[object]]]

BACKENDS = ("tensorflow", "jax", "torch")
MOST_ROUNDS = int(os.environ.get("ROUNDS", 21))

# On some processors TensorFlow's default allocator keeps no statistics.
COUNTING_MEMORY = {"TF_CPU_ALLOCATOR_USE_BFC": "true"}


@dataclasses.dataclass
class Comparison:
    """The median measure of each contender, and median ratios of the measures within one round."""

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


def compare(
    ours: Contender, theirs: Contender, *, rounds: int = 21, measure: Callable[..., float] = seconds
) -> Comparison:
    """Measures `ours`, `theirs` and `theirs` again in rotating order, after a warm-up call each."""
    contenders = [ours, theirs, theirs]
    ours(), theirs()
    times = [[0.0] * 3 for _ in range(min(rounds, MOST_ROUNDS))]
    for number, row in enumerate(times):
        for turn in range(3):
            index = (turn + number) % 3
            row[index] = measure(contenders[index])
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


def run(main: Callable[[], None], *parts: Part) -> None:
    """Calls `main`, or in a process that `rows_from` has started, sends the rows of one part."""
    if not sys.argv[1:]:
        return main()
    for row in {part.__name__: part for part in parts}[sys.argv[1]]():
        print(json.dumps(row), flush=True)


def rows_from(part: Part, **environment: str) -> Iterator[Any]:
    """The rows of `part` as they are measured, in a process of its own."""
    command = [sys.executable, "-m", sys.modules["__main__"].__spec__.name, part.__name__]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as process:
        yield from map(json.loads, process.stdout)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


def on_backends(part: Part, backends: Iterable[str] = BACKENDS) -> Iterator[Any]:
    for backend in backends:
        yield from rows_from(part, KERAS_BACKEND=backend)


def verdict(ratio: float, target: float | None) -> str:
    return "" if target is None else f"{target:.3g}: {'met' if ratio <= target else '**missed**'}"


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as soon as it is known."""
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
