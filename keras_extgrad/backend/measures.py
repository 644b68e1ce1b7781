"""The size and the health of one tensor, in operations that every backend has."""

from keras import ops

from keras_extgrad.values import tensors
from keras_extgrad.values.types import Tensor, Tensors

# A sum of squares in this range proves that every value is finite, and has lost none that counts.
SQUARES = 1e-24, 1e36


def of(tensor: Tensor, *, may_branch: bool) -> Tensor:
    """The norm of a dense tensor, and how many zeros, non-finite values and values it has.

    Args:
        tensor: Real or complex.
        may_branch: Whether a conditional is cheap. On a device, the host would wait for it.
    """
    flat = ops.reshape(ops.stop_gradient(tensor), (-1,))
    flat = ops.abs(flat) if tensors.is_complex(flat) else tensors.widen(flat)
    size = ops.cast(ops.size(flat), "float32")

    def count(flags: Tensor) -> Tensor:
        return ops.sum(ops.cast(flags, "float32"))

    def carefully() -> Tensors:
        # Squares leave float32 at 1e19 and at 1e-19, so the values are divided by the largest.
        peak = ops.max(ops.abs(flat), initial=None if flat.shape[0] else 0)
        unit = ops.where(ops.logical_and(peak > 0, ops.isfinite(peak)), peak, ops.ones_like(peak))
        norm = ops.cast(unit * ops.sqrt(ops.sum(ops.square(flat / unit))), "float32")
        return [norm, count(ops.equal(flat, 0)), count(ops.logical_not(ops.isfinite(flat)))]

    if not may_branch:
        return ops.stack([*carefully(), size])
    square = ops.cast(ops.sum(ops.square(flat)), "float32")

    def quickly() -> Tensors:
        # Without a compiler to fuse them, a comparison and a cast cost more than this division.
        nonzero = count(ops.divide_no_nan(flat, flat))
        return [ops.sqrt(square), ops.relu(size - nonzero), ops.zeros((), "float32")]

    is_ordinary = ops.logical_and(square > SQUARES[0], square < SQUARES[1])
    return ops.stack([*ops.cond(is_ordinary, quickly, carefully), size])
