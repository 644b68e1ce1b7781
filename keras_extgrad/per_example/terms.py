"""The examples' gradients of one weight, in a form that need not hold them.

A linear layer's gradient for one example is `left.T @ right`, where `left` has the layer's input at
each of `t` positions and `right` has its output's gradient. The squared norm of that is
`sum((left @ left.T) * (right @ right.T))`, which takes `t * t` numbers and not one for each weight
(Goodfellow, 2015, arXiv 1510.01799; Bu et al., 2022, arXiv 2210.00038).
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from keras import ops

from keras_extgrad import backend
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Tensor

# Inner products of positions give a squared norm to within rounding of their largest terms. It is
# found another way where the positions cancel: below the first share of the sum of their own
# squared norms, or below the second of the square of the sum of their norms.
_CANCELLED = 1e-2, 1e-4

# The rounding that is left in a sum of positions, as a share of the sum of their norms. It counts
# toward the norm, so that clipping bounds that too.
_ROUNDING = {"float32": 2.0**-21, "float64": 2.0**-50}


class Factors:
    """One number for each example. One whose factor is 0 adds nothing, even if it has NaN.

    Args:
        values: The numbers.
        are_finite: Whether every example's gradient is known to be finite.
    """

    def __init__(self, values: Tensor, *, are_finite: bool = False) -> None:
        self.left_out: Any  # A boolean tensor, or `None`. To mypy, `==` gives a `bool`.
        self.values, self.left_out = values, None if are_finite else values == 0


@dataclasses.dataclass(frozen=True)
class Explicit:
    """One gradient for each example, along the first axis."""

    values: Tensor

    def each(self) -> Tensor:
        return self.values

    def total(self, factors: Factors) -> Tensor:
        values = _kept(self.values, factors)
        return ops.tensordot(tensors.cast(factors.values, tensors.dtype_of(values)), values, 1)

    def squares(self) -> Tensor:
        return _squares(ops.reshape(self.values, (-1, math.prod(self.values.shape[1:]))))

    def grouped(self, rows: Any, count: Any) -> "Explicit":
        """Takes each `count` gradients in turn for those of one of `rows` examples."""
        return Explicit(ops.sum(ops.reshape(self.values, (rows, count, *self.values.shape[1:])), 1))


@dataclasses.dataclass(frozen=True)
class Folding:
    """How a weight is read as a stack of matrices.

    Attributes:
        matrices: Their number, height and width.
        sizes: The same numbers, split into the axes that they are made of.
        order: The places in `sizes` of the weight's axes.
        shape: The weight's shape, in which neighbouring axes may be one.
    """

    matrices: tuple[int, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]

    def unfold(self, stack: Tensor) -> Tensor:
        """The weight's gradient from its matrices, which may have a batch axis before them."""
        batch = tuple(ops.shape(stack)[:-3])
        order = (*range(len(batch)), *(place + len(batch) for place in self.order))
        stack = _transposed(ops.reshape(stack, (*batch, *self.sizes)), order)
        return ops.reshape(stack, (*batch, *self.shape))


@dataclasses.dataclass(frozen=True)
class Product:
    """Gradients that are `left.T @ right`. Both are (examples, matrices, positions, values).

    An integer `left` has no axis of values: each number stands for a one-hot vector.
    """

    left: Tensor
    right: Tensor
    folding: Folding

    @property
    def is_lookup(self) -> bool:
        return len(self.left.shape) == 3

    def each(self) -> Tensor:
        if not self.is_lookup:
            return self.folding.unfold(ops.matmul(ops.swapaxes(self.left, 2, 3), self.right))
        rows, (_, height, width) = ops.shape(self.left)[0], self.folding.matrices
        places = self.left + height * ops.arange(rows, dtype="int32")[:, None, None]
        sums = _sums_at(places, self.right, rows * height)
        return self.folding.unfold(ops.reshape(sums, (rows, 1, height, width)))

    def total(self, factors: Factors) -> Tensor:
        count, height, width = self.folding.matrices
        column = tensors.cast(_column(factors.values, self.right), tensors.dtype_of(self.right))
        right = _kept(self.right, factors) * column
        if self.is_lookup:
            return self.folding.unfold(_sums_at(self.left, right, height)[None])
        left = _kept(self.left, factors)
        if count > 1:
            return self.folding.unfold(ops.einsum("bmtp,bmtq->mpq", left, right))
        left, right = ops.reshape(left, (-1, height)), ops.reshape(right, (-1, width))
        return self.folding.unfold(ops.matmul(ops.transpose(left), right)[None])

    def grouped(self, rows: Any, count: Any) -> "Product":
        """Takes each `count` gradients in turn for those of one of `rows` examples."""

        def group(tensor: Tensor) -> Tensor:
            _, matrices, positions, *values = ops.shape(tensor)
            tensor = ops.swapaxes(ops.reshape(tensor, (rows, count, *ops.shape(tensor)[1:])), 1, 2)
            return ops.reshape(tensor, (rows, matrices, count * positions, *values))

        return Product(group(self.left), group(self.right), self.folding)

    def row(self, index: Any) -> "Product":
        """That of one example, as a batch of one."""
        return Product(self.left[index][None], self.right[index][None], self.folding)

    def inner(self, other: "Product") -> Tensor:
        """For each example, the inner product of this gradient and the other."""
        if other.is_lookup and not self.is_lookup:
            return other.inner(self)
        if other.is_lookup:
            lefts = ops.cast(self.left[..., None] == other.left[:, :, None], self.right.dtype)
        elif self.is_lookup:
            lefts = ops.take_along_axis(ops.swapaxes(other.left, 2, 3), self.left[..., None], 2)
        else:
            lefts = _gram(self.left, other.left)
        return ops.sum(lefts * _gram(self.right, other.right), axis=(1, 2, 3))

    def position_squares(self) -> Tensor:
        """The squared norm of what each position adds to each matrix."""
        squares = _squares(self.right)
        return squares if self.is_lookup else squares * _squares(self.left)


Term = Explicit | Product


def product(equation: str, left: Tensor, right: Tensor, shape: Sequence[int]) -> Product:
    """The gradient that `einsum(equation, left, right)` gives for each example alone.

    Args:
        equation: Without an ellipsis. The first axis of both tensors is the batch.
        left: A tensor.
        right: Another.
        shape: The weight's shape, which the result of `einsum` can be reshaped to.
    """
    operands, of_weight = equation.split("->")
    of_left, of_right = operands.split(",")
    shared = [axis for axis in of_weight if axis in of_left and axis in of_right]
    positions = [axis for axis in of_left[1:] if axis in of_right and axis not in of_weight]
    sides = [[a for a in of_weight if a in own and a not in shared] for own in (of_left, of_right)]

    def arranged(tensor: Tensor, axes: str, own: list[str]) -> Tensor:
        groups = [axes[0]], shared, positions, own
        kept = [axis for group in groups for axis in group]
        if summed := [place for place, axis in enumerate(axes) if axis not in kept]:
            tensor, axes = ops.sum(tensor, summed), "".join(a for a in axes if a in kept)
        sizes = dict(zip(axes, ops.shape(tensor), strict=True))
        tensor = _transposed(tensor, [axes.index(axis) for axis in kept])
        return ops.reshape(tensor, [math.prod(sizes[axis] for axis in group) for group in groups])

    sizes = dict(zip(of_left + of_right, (*left.shape, *right.shape), strict=True))
    groups, folded = (shared, *sides), [*shared, *sides[0], *sides[1]]
    folding = Folding(
        tuple(math.prod(sizes[axis] for axis in group) for group in groups),
        tuple(sizes[axis] for axis in folded),
        tuple(map(folded.index, of_weight)),
        tuple(shape),
    )
    return Product(arranged(left, of_left, sides[0]), arranged(right, of_right, sides[1]), folding)


def lookup(indices: Tensor, right: Tensor, shape: Sequence[int]) -> Product:
    """The gradient of a table, from (examples, positions) indices and those rows' gradients."""
    folding = Folding((1, *shape), tuple(shape), (0, 1), tuple(shape))
    return Product(indices[:, None], right[:, None], folding)


class Sum:
    """All the `terms` of one weight, which has one for each time that it was used."""

    def __init__(self, terms: list[Term]) -> None:
        self.terms = terms
        self._products = [term for term in terms if isinstance(term, Product)]
        self._is_cheaper: Any = False
        if len(self._products) == len(terms) and len({p.folding for p in self._products}) == 1:
            positions = sum(ops.shape(term.right)[2] for term in self._products)
            _, height, width = self._products[0].folding.matrices
            self._is_cheaper = positions <= max(1, math.isqrt(height * width // 2))
        self._formed: list[Term] | None = None

    @property
    def _terms(self) -> list[Term]:
        """The cheaper form. The gradients are formed once, and only if someone asks."""
        if self._is_cheaper is not False:
            return self.terms
        if self._formed is None:
            self._formed = [Explicit(functools.reduce(ops.add, [t.each() for t in self.terms]))]
        return self._formed

    def each(self) -> Tensor:
        """The examples' gradients."""
        return functools.reduce(ops.add, [term.each() for term in self._terms])

    def total(self, factors: Factors) -> Tensor:
        """Their weighted sum."""
        return functools.reduce(ops.add, [term.total(factors) for term in self._terms])

    def squares(self) -> Tensor:
        """Their squared norms."""
        if isinstance(self._is_cheaper, bool):
            return self._by_positions() if self._is_cheaper else self._by_weights()
        return ops.cond(self._is_cheaper, self._by_positions, self._by_weights)

    def _by_weights(self) -> Tensor:
        return Explicit(self.each()).squares()

    def _by_positions(self) -> Tensor:
        terms, own = self._products, [term.position_squares() for term in self._products]
        if len(terms) == 1 and own[0].shape[2] == 1:
            return ops.sum(own[0], axis=(1, 2))
        pairs = ((a, b) for index, a in enumerate(terms) for b in terms[index:])
        squares: Any = sum(a.inner(b) * (1 if a is b else 2) for a, b in pairs)
        apart = sum(ops.sum(part, axis=(1, 2)) for part in own)
        most = ops.sum(ops.square(sum(ops.sum(ops.sqrt(part), axis=2) for part in own)), axis=1)
        cancels = squares < ops.maximum(_CANCELLED[0] * apart, _CANCELLED[1] * most)
        return self._one_by_one(cancels, squares) + _ROUNDING[tensors.dtype_of(most)] ** 2 * most

    def _one_by_one(self, chosen: Tensor, squares: Tensor) -> Tensor:
        """`squares` with those of the chosen rows from their gradients, of which one is held."""
        if not backend.compiler.tracing() and not ops.any(chosen):
            return squares  # JAX would compile the loop in each call.
        places = ops.arange(ops.shape(squares)[0], dtype="int32")

        def take(left: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
            index = ops.cast(ops.argmax(ops.cast(left, "int32")), "int32")
            gradient = functools.reduce(ops.add, [p.row(index).each() for p in self._products])
            is_taken = ops.equal(places, index)
            found = ops.where(is_taken, ops.sum(ops.square(gradient)), squares)
            return ops.logical_and(left, ops.logical_not(is_taken)), found

        return ops.while_loop(lambda left, _: ops.any(left), take, (chosen, squares))[1]


def _transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == sorted(order) else ops.transpose(tensor, order)


def _gram(a: Tensor, b: Tensor) -> Tensor:
    return ops.einsum("bmtp,bmup->bmtu", a, b)  # For `matmul`, XLA would copy `b` transposed.


def _sums_at(places: Tensor, values: Tensor, count: Any) -> Tensor:
    return ops.segment_sum(ops.reshape(values, (-1, values.shape[-1])), ops.ravel(places), count)


def _squares(vectors: Tensor) -> Tensor:
    return ops.norm(vectors, axis=-1) ** 2


def _column(values: Tensor, like: Tensor) -> Tensor:
    return values[(slice(None), *[None] * (len(like.shape) - 1))]


def _kept(values: Tensor, factors: Factors) -> Tensor:
    if factors.left_out is None:
        return values
    return ops.where(_column(factors.left_out, values), ops.zeros((), values.dtype), values)
