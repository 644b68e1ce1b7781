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


class Pins:
    """The checkpoints that stay for the last `most` labels, listed in the file `index`."""

    def __init__(self, index: Path, most: int) -> None:
        self._index, self._most = index, most
        self._names = json.loads(index.read_text()) if index.exists() else {}  # The oldest first.

    def __contains__(self, path: Path) -> bool:
        return path.name in self._names.values()

    def add(self, path: Path, label: str) -> None:
        """Keeps a checkpoint in place of the one that the label had before."""
        others = [pin for pin in self._names.items() if pin[0] != label]
        names = dict([*others, (label, path.name)][-self._most :])
        _write_whole(self._index, json.dumps(names, indent=1).encode())
        self._names = names


class Checkpoints:
    """A folder of numbered checkpoints.

    Args:
        folder: The folder.
        keep: How many of the newest stay.
        keep_saved: How many more stay for the files that clients have saved last, and how many
            for the states that the server has left for another checkpoint.
        is_temporary: Whether no one has asked for the folder.
    """

    def __init__(
        self, folder: str | os.PathLike, keep: int, keep_saved: int, *, is_temporary: bool = False
    ) -> None:
        self.folder, self.is_temporary = Path(folder), is_temporary
        self._keep = keep
        self.folder.mkdir(parents=True, exist_ok=True)
        self.saved = Pins(self.folder / "saved.json", keep_saved)
        self.left = Pins(self.folder / "left.json", keep_saved)

    def __iter__(self) -> Iterator[Path]:
        return iter(newest_first(self.folder))

    def write(self, progress: dict[str, Any], state: Any, named: dict[str, np.ndarray]) -> Path:
        """Writes a checkpoint.

        Args:
            progress: JSON.
            state: A tree of arrays and numbers.
            named: Those of its arrays that have names of their own. The others get their paths.
        """
        newest = next(iter(self), None)
        number = int(newest.stem.removeprefix("server-")) + 1 if newest else 1
        path = self.folder / f"server-{number:08d}.safetensors"
        tensors: dict[str, np.ndarray] = {}
        tree = _flatten(state, "", {id(array): name for name, array in named.items()}, tensors)
        metadata = {
            "format": str(FORMAT),
            "progress": json.dumps(progress),
            "state": json.dumps(tree),
        }
        _write_whole(path, safetensors.numpy.save(tensors, metadata))
        return path

    def is_pinned(self, path: Path) -> bool:
        return path in self.saved or path in self.left

    def prune(self) -> None:
        for stale in list(self)[self._keep :]:
            if not self.is_pinned(stale):
                stale.unlink()


def newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"server-{'[0-9]' * 8}.safetensors"), reverse=True)


def _write_whole(path: Path, data: bytes) -> None:
    unfinished = path.with_name("unfinished.tmp")
    try:
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_progress(path: Path) -> dict[str, Any]:
    """Returns a checkpoint's positions without reading its tensors."""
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


def _flatten(tree: Any, path: str, names: dict[int, str], tensors: dict[str, np.ndarray]) -> Any:
    """Returns `tree` as JSON, with its arrays moved into `tensors`."""

    def below(key: Any, value: Any) -> Any:
        return _flatten(value, f"{path}/{key}" if path else str(key), names, tensors)

    if isinstance(tree, np.ndarray | np.generic):
        name = names.get(id(tree), path)
        name = f"{name}#{len(tensors)}" if name in tensors else name
        tensors[name] = np.asarray(tree, order="C")
        return {"tensor": name}
    if isinstance(tree, dict):  # As pairs, because an optimizer's keys are integers.
        return {"dict": [[key, below(key, value)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        kind = "list" if isinstance(tree, list) else "tuple"
        return {kind: [below(*item) for item in enumerate(tree)]}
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
