"""The message format: a safetensors file whose tensor `header` holds a JSON object."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from keras_extgrad.split import encodings
from keras_extgrad.split.errors import SplitError

VERSION = 1
SERVICE = "keras_extgrad.Split"
METHOD = "Exchange"

_MAX_HEADER_BYTES = 2**16
_REQUIRED: Any = object()

T = TypeVar("T")


@dataclass
class Message:
    """A request or a reply.

    Attributes:
        header: The fields, as JSON can hold them.
        tensors: The arrays by name, decoded.
        encodings: The encoding on the wire of each tensor that has one.
        size: The bytes that it took on the wire, once received.
    """

    header: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    encodings: dict[str, str] = field(default_factory=dict)
    size: int = 0

    def get(self, name: str, kind: type[T], default: Any = _REQUIRED) -> T:
        """Returns a field of the header, which came from the other side and so is checked."""
        value = self.header.get(name)
        if value is None and default is not _REQUIRED:
            return default
        if not _is_a(value, kind):
            raise malformed(f"its field {name!r} should be a {kind.__name__}, not {value!r:.80}")
        return value  # type: ignore[return-value]

    def get_list(self, name: str, kind: type[T]) -> list[T]:
        """Returns a field that lists values of one kind; a missing field is an empty list."""
        values = self.get(name, list, [])
        if not all(_is_a(value, kind) for value in values):
            raise malformed(f"its field {name!r} should list {kind.__name__}s, not {values!r:.80}")
        return values

    def put_series(self, name: str, arrays: list[np.ndarray], encoding: str | None) -> None:
        """Adds the tensors `name.0`, `name.1` and so on."""
        for index, array in enumerate(arrays):
            self.tensors[f"{name}.{index}"] = array
            if encoding:
                self.encodings[f"{name}.{index}"] = encoding

    def series(self, name: str) -> list[np.ndarray]:
        """Returns the tensors `name.0`, `name.1` and so on, of which there must be one."""
        arrays: list[np.ndarray] = []
        while (array := self.tensors.get(f"{name}.{len(arrays)}")) is not None:
            arrays.append(array)
        if not arrays:
            raise malformed(f"it lacks the tensor '{name}.0'")
        return arrays


def pack(message: Message) -> bytes:
    """Returns the bytes of a message."""
    tensors, encoded = {}, {}
    for name, array in message.tensors.items():
        array = _portable(name, array)
        encoding = message.encodings.get(name)
        if encoding and _encodable(array):
            parts = encodings.get(encoding).encode(array.astype(np.float32, copy=False))
            tensors.update({f"{name}/{key}": _portable(name, part) for key, part in parts.items()})
            encoded[name] = {"encoding": encoding, "shape": array.shape}
        else:
            tensors[name] = array
    header = {"version": VERSION, **message.header, **({"encoded": encoded} if encoded else {})}
    tensors["header"] = np.frombuffer(json.dumps(header, separators=(",", ":")).encode(), np.uint8)
    return safetensors.numpy.save(tensors)


def unpack(data: bytes, max_decoded_bytes: int) -> Message:
    """Reads a message from untrusted bytes, and raises nothing but `SplitError`."""
    if len(data) > 8 + _MAX_HEADER_BYTES < 8 + int.from_bytes(data[:8], "little"):
        raise malformed(f"its table of tensors is longer than {_MAX_HEADER_BYTES} bytes")
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise malformed(
            f"it is truncated, or no safetensors file of NumPy types ({error})"
        ) from None
    message = Message(_header(tensors.pop("header", None)), size=len(data))
    version = message.get("version", int)
    if version != VERSION:
        raise SplitError(
            f"A message of protocol version {version} reached a peer that speaks version "
            f"{VERSION}. Install the same release of keras_extgrad on both sides.",
            "version",
        )
    message.tensors = {name: array for name, array in tensors.items() if "/" not in name}
    shapes = {}
    for name, fields in message.get("encoded", dict, {}).items():
        entry = Message(fields if isinstance(fields, dict) else {})
        message.encodings[name] = entry.get("encoding", str)
        shapes[name] = shape = tuple(entry.get_list("shape", int))
        if not 0 < len(shape) <= 32 or min(shape) < 1:
            raise malformed(f"its tensor {name!r:.80} cannot have the shape {shape!r:.80}")
    # Counted before anything is decoded: a few sparse values can claim any size.
    size = sum(array.nbytes for array in message.tensors.values())
    size += sum(4 * math.prod(shape) for shape in shapes.values())
    if size > max_decoded_bytes:
        raise SplitError(
            f"The message's tensors take {size} bytes once decoded, and Limits.decoded_bytes is "
            f"{max_decoded_bytes}. Send smaller batches, or raise the limit.",
            "limit",
        )
    for name, shape in shapes.items():
        message.tensors[name] = _decode(name, message.encodings[name], shape, tensors)
    return message


def malformed(reason: str) -> SplitError:
    """The error for a message that breaks the protocol."""
    return SplitError(f"The message is malformed: {reason}.", "malformed")


def _decode(name: str, encoding: str, shape: tuple[int, ...], tensors: dict) -> np.ndarray:
    prefix = f"{name}/"
    parts = {key[len(prefix) :]: part for key, part in tensors.items() if key.startswith(prefix)}
    try:
        with np.errstate(all="ignore"):  # Whoever uses the values checks that they are finite.
            return encodings.get(encoding).decode(parts, shape)
    except ValueError as error:
        raise malformed(f"its tensor {name!r:.80} does not decode: {error!s:.200}") from None


def _header(array: np.ndarray | None) -> dict[str, Any]:
    if array is None or array.nbytes > _MAX_HEADER_BYTES:
        raise malformed(f"it needs a tensor 'header' of at most {_MAX_HEADER_BYTES} bytes")
    try:
        header = json.loads(array.tobytes().decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise malformed("its header is not a JSON object")
    return header


def _is_a(value: object, kind: type) -> bool:
    if type(value) is int:
        return kind in (int, float) and abs(value) < 2**63
    return type(value) is kind


def _encodable(array: np.ndarray) -> bool:
    # NaN and infinity travel as they are, so that the other side sees and names them.
    if array.dtype.kind != "f" or not array.ndim or not array.size:
        return False
    return float(np.abs(array).max()) < 1e38


def _portable(name: str, array: np.ndarray) -> np.ndarray:
    """Returns the array as safetensors reads it: contiguous, and of a type that NumPy knows."""
    if array.dtype.kind not in "biuf":
        if array.dtype.name != "bfloat16":
            raise SplitError(
                f"Only numbers travel to a server, but {name!r} has dtype {array.dtype}.", "batch"
            )
        array = array.astype(np.float32)
    return np.asarray(array, order="C")
