"""Small quadratic problems, solved inside a compiled step."""

from keras import ops

from keras_extgrad.values.types import Tensor

# Added to a diagonal of about 1, so that equal or opposite gradients leave one solution.
_RIDGE = 2e-6


def normalized(gramian: Tensor) -> Tensor:
    """`gramian` over its trace. One that is zero or not finite becomes zeros."""
    result = gramian / ops.trace(gramian)
    return ops.where(ops.all(ops.isfinite(result)), result, 0)


def nonnegative(quadratic: Tensor, linear: Tensor) -> Tensor:
    """For each problem along the first axis, the `x >= 0` with the least `x'Qx / 2 + q'x`.

    It guesses which entries are above zero, solves for those, and changes the guess wherever the
    result is not optimal. A few rounds change all such entries, which mostly ends it. Later ones
    change only the first, which is sure to end if `Q` is positive definite (Murty's rule).
    """
    count = linear.shape[-1]
    identity, slack = ops.eye(count, dtype=linear.dtype), 1e-6 * ops.abs(linear)

    def attempt(round: Tensor, free: Tensor, wrong: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        is_first = ops.cumsum(wrong, axis=1) == 1
        free = ops.abs(free - ops.where(ops.logical_or(is_first, round < 4), wrong, 0))
        system = quadratic * free[:, None] * free[..., None] + identity * (1 - free[:, None])
        x = ops.solve(system, -(linear * free)[..., None])[..., 0]
        slope = ops.sum(quadratic * x[:, None], axis=2) + linear
        return round + 1, free, ops.cast(ops.where(free > 0, x, slope + slack) < 0, x.dtype), x

    def goes_on(round: Tensor, free: Tensor, wrong: Tensor, _: Tensor) -> Tensor:
        return ops.logical_and(ops.any(wrong > 0), round < 10 * count)

    zeros, wrong = ops.zeros_like(linear), ops.cast(linear < 0, linear.dtype)
    start = ops.zeros((), "int32"), zeros, wrong, zeros
    return ops.relu(ops.while_loop(goes_on, attempt, start)[-1])


def shortest_mixture(gramians: Tensor) -> Tensor:
    """For each Gramian along the first axis, the convex weights that give the shortest vector."""
    # In units of each vector's own length, since one loss may be many times another. Those weights
    # are a multiple of the `x >= 0` with the least `x'Gx + (sum(x) - 1)**2`.
    lengths = ops.sqrt(ops.maximum(ops.diagonal(gramians, axis1=1, axis2=2), 1e-24))
    units = ops.min(lengths, axis=1, keepdims=True) / lengths
    cosines = ops.clip(gramians / lengths[:, None] / lengths[..., None], -1, 1)
    ridge = _RIDGE * ops.eye(gramians.shape[-1], dtype=gramians.dtype)
    weights = units * nonnegative(cosines + ridge + units[:, None] * units[..., None], -units)
    return weights / ops.sum(weights, axis=1, keepdims=True)
