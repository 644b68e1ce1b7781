"""The server's checkpoints: safetensors files that appear whole or not at all."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

FORMAT = 1


class Checkpoints:
    """A folder of numbered checkpoints, of which the newest `keep` stay."""

    def __init__(self, folder: str | os.PathLike, keep: int) -> None:
        self.folder = Path(folder)
        self.keep = keep
        self.folder.mkdir(parents=True, exist_ok=True)

    def __iter__(self) -> Iterator[Path]:
        """The files, newest first."""
        return iter(sorted(self.folder.glob(f"server-{'[0-9]' * 8}.safetensors"), reverse=True))

    def write(self, progress: dict[str, Any], state: Any) -> Path:
        """Writes `progress`, which is JSON, and `state`, which is a tree of arrays and numbers."""
        older = list(self)
        number = int(older[0].stem.removeprefix("server-")) + 1 if older else 1
        path = self.folder / f"server-{number:08d}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        metadata = {
            "format": str(FORMAT),
            "progress": json.dumps(progress),
            "state": json.dumps(_flatten(state, tensors)),
        }
        unfinished = self.folder / "unfinished.tmp"
        with unfinished.open("wb") as file:
            file.write(safetensors.numpy.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        for stale in older[self.keep - 1 :]:
            stale.unlink()
        return path


def read_progress(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's step counts without reading its tensors."""
    with _open(path) as file:
        return json.loads(file.metadata()["progress"])


def read_state(path: Path) -> Any:
    """Returns the tree that `Checkpoints.write` was given."""
    with _open(path) as file:
        return _unflatten(json.loads(file.metadata()["state"]), file)


def _open(path: Path) -> Any:
    try:
        file = safetensors.safe_open(path, "np")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"The checkpoint {path} is damaged ({error}). Remove it to use the one before."
        ) from None
    found = (file.metadata() or {}).get("format")
    if found != str(FORMAT):
        raise ValueError(
            f"The checkpoint {path} has format {found}, and this release reads format {FORMAT}. "
            "Use the release of keras_extgrad that wrote it."
        )
    return file


def _flatten(tree: Any, tensors: dict[str, np.ndarray]) -> Any:
    """Returns `tree` as JSON, with its arrays moved into `tensors`."""
    if isinstance(tree, np.ndarray | np.generic):
        name = str(len(tensors))
        tensors[name] = np.asarray(tree, order="C")
        return {"tensor": name}
    if isinstance(tree, dict):  # As pairs, because an optimizer's keys are integers.
        return {"dict": [[key, _flatten(value, tensors)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        kind = "list" if isinstance(tree, list) else "tuple"
        return {kind: [_flatten(value, tensors) for value in tree]}
    return tree


def _unflatten(tree: Any, file: Any) -> Any:
    match tree:
        case {"tensor": name}:
            return np.array(file.get_tensor(name))
        case {"dict": pairs}:
            return {key: _unflatten(value, file) for key, value in pairs}
        case {"list": values}:
            return [_unflatten(value, file) for value in values]
        case {"tuple": values}:
            return tuple(_unflatten(value, file) for value in values)
    return tree
