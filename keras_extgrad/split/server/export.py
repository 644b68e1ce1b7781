"""Takes the server's model out of a checkpoint."""

from pathlib import Path
from typing import Any

from keras_extgrad.split.server import checkpoints, counts
from keras_extgrad.split.server.server import as_top


def export(model: Any, folder: Path, out: Path, step: int | None = None) -> int:
    """Writes `model` as the newest checkpoint has it, or that of `step`. Returns the step."""
    steps = {p: checkpoints.read_progress(p)["step"] for p in checkpoints.newest_first(folder)}
    path = next((path for path, found in steps.items() if step in (None, found)), None)
    if path is None:
        others = f"It has those of steps {sorted(set(steps.values()))}."
        raise ValueError(
            f"{folder} has no checkpoint{f' of step {step}' if steps else ''}. "
            + (others if steps else "Name the server's `--checkpoint-dir`.")
        )
    top = as_top(model, None, None, {}, (), None)
    counts.load(top, path)
    top.export(out)
    return steps[path]
