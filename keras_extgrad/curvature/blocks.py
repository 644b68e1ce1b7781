"""The examples' gradients, block by block, and sums over them that need not form them.

A block is one weight, or a kernel with its bias as one more row. Its gradient is a stack of
matrices. For a linear layer that is `left.T @ right` (see `per_example/terms.py`), and any other
weight is a single row. Each function here is compiled with the passes of one batch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
from keras import layers, ops

from keras_extgrad.compat import keras as private
from keras_extgrad.per_example.examples import Group
from keras_extgrad.per_example.terms import Explicit, Factors, Folding, Product, Term
from keras_extgrad.values.types import Tensor

# A wider factor, such as a vocabulary's, takes too long to decompose, and counts as diagonal.
_WIDEST = 8192
# A larger block's gradients are formed for one example at a time.
_LARGEST = 2**20


class Block(NamedTuple):
    """The places of its weight and any bias, and how a linear layer's weight makes matrices."""

    weight: int
    bias: int | None
    folding: Folding | None


# The places of the weights in question, each with that of a bias to fold in, or `None`.
Choice = tuple[tuple[int, int | None], ...]
# The eigenvectors of a block's two factors. `None` stands for the identity.
Basis = tuple[Tensor | None, Tensor | None]
Bases = dict[Block, Basis]


def choice(model: keras.Model, places: list[int], *, folds: bool) -> Choice:
    """With `folds`, a bias joins its kernel if both are among the weights at `places`."""
    weights = model.trainable_weights
    own = {id(weights[place]): place for place in places}
    pairs = map(_kernel_and_bias, private.sublayers(model, recursive=True) if folds else ())
    biases = {own[id(k)]: own[id(b)] for k, b in pairs if id(k) in own and id(b) in own}
    return tuple((place, biases.get(place)) for place in places if place not in biases.values())


def _kernel_and_bias(layer: Any) -> tuple[Any, Any]:
    """If the gradient of a layer's bias is the sum of its kernel's `right` over the positions."""
    plain = layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D
    fits = type(layer) in (*plain, layers.DepthwiseConv1D, layers.DepthwiseConv2D)
    if type(layer) is layers.EinsumDense:
        of_input, of_kernel, of_output = layer.equation.replace("->", ",").split(",")
        columns = [axis for axis in of_kernel if axis in of_output]
        fits = columns == [axis for axis in of_output if axis in (layer.bias_axes or "")]
        fits &= set(columns).isdisjoint(of_input)
    is_whole = fits and layer.built and not getattr(layer, "lora_enabled", False)
    return (layer.kernel, layer.bias) if is_whole and not layer.quantization_mode else (None, None)


def _blocks(group: Group, chosen: Choice) -> Iterator[tuple[Block, list[Term]]]:
    """Each block that a gradient reaches, with its terms as stacks of matrices."""
    for weight, bias in chosen:
        sums: list[Any] = [group.sums[place] for place in (weight, bias) if place is not None]
        terms = sums[0].terms if sums[0] else []
        foldings = {getattr(term, "folding", None) for term in terms}
        folding = foldings.pop() if len(foldings) == 1 else None
        # A kernel that another layer shares has more terms than this layer's bias.
        folds = (
            bias is not None
            and folding is not None
            and sums[1]
            and len(sums[1].terms) == len(terms)
        )
        if folding is not None:
            yield Block(weight, bias if folds else None, folding), _joined(terms, bool(folds))
        for place, own in zip((weight, bias), sums, strict=False):
            if own and not (folds or (place == weight and folding is not None)):
                each = own.each()
                row = ops.reshape(each, (-1, 1, 1, math.prod(each.shape[1:])))
                yield Block(place, None, None), [Explicit(row)]  # type: ignore[arg-type]


def _joined(products: list[Product], has_bias: bool) -> list[Term]:
    """One product for all lookups and one for all other uses, along their positions."""
    count, height, width = products[0].folding.matrices
    shape = count, height + has_bias, width
    found: list[Term] = []
    for is_lookup in (False, True):
        if own := [one for one in products if one.is_lookup == is_lookup]:
            lefts, rights = zip(*((one.left, one.right) for one in own), strict=True)
            left, right = (ops.concatenate(s, 2) if s[1:] else s[0] for s in (lefts, rights))
            left = ops.concatenate([left, ops.ones_like(left[..., :1])], -1) if has_bias else left
            found.append(Product(left, right, Folding(shape, shape, (0, 1, 2), shape)))
    return found


# What is compiled. Each gives one result for each group of rows.


def factors(groups: list[Group], chosen: Choice) -> list[dict[Block, Basis]]:
    """The sums of the outer products of `left` and of `right`, over rows and positions."""

    def of_side(terms: list[Any], side: str) -> Tensor | None:
        values = [getattr(term, side) for term in terms]
        if any(len(value.shape) < 4 or value.shape[-1] > _WIDEST for value in values):
            return None
        return functools.reduce(ops.add, map(_outer_products, values))

    return [
        {
            block: (of_side(terms, "left"), of_side(terms, "right"))
            for block, terms in _blocks(group, chosen)
            if block.folding is not None
        }
        for group in groups
    ]


def squares(groups: list[Group], chosen: Choice, bases: Bases) -> list[dict[Block, Tensor]]:
    """The sum over the rows of each entry's square."""
    return [
        {block: _sum_of_squares(terms) for block, terms in _rotated(group, chosen, bases)}
        for group in groups
    ]


def scaled(
    groups: list[Group], chosen: Choice, bases: Bases, scales: dict[Block, Tensor]
) -> list[tuple[Tensor, dict[Block, Tensor]]]:
    """Zeros for the rows, and their gradients times `scales`."""
    return [
        (
            ops.zeros((group.rows,)),
            {b: _formed(terms) * scales.get(b, 1.0) for b, terms in _rotated(group, chosen, bases)},
        )
        for group in groups
    ]


def products(
    groups: list[Group], chosen: Choice, bases: Bases, queries: dict[Block, Tensor], zeros: Tensor
) -> list[Tensor]:
    """The inner product of each row with each query, for each of which there is one of `zeros`."""

    def of_group(group: Group) -> Tensor:
        found = _rotated(group, chosen, bases)
        parts = (_inner(term, queries[b]) for b, terms in found if b in queries for term in terms)
        return sum(parts, ops.zeros((group.rows, 1), zeros.dtype) + zeros)

    return list(map(of_group, groups))


def own_products(
    groups: list[Group], chosen: Choice, bases: Bases, scales: dict[Block, Tensor], zero: Tensor
) -> list[Tensor]:
    """The inner product of each row with itself times `scales`."""

    def of_group(group: Group) -> Tensor:
        found = _rotated(group, chosen, bases)
        parts = (_squared_norms(terms, scales.get(block)) for block, terms in found)
        return sum(parts, ops.zeros((group.rows,), zero.dtype))

    return list(map(of_group, groups))


# One block


def _outer_products(values: Tensor) -> Tensor:
    if values.shape[1] > 1:
        return ops.einsum("bmtp,bmtq->mpq", values, values)
    flat = ops.reshape(values, (-1, values.shape[-1]))
    return ops.einsum("np,nq->pq", flat, flat)[None]


def _rotated(group: Group, chosen: Choice, bases: Bases) -> Iterator[tuple[Block, list[Term]]]:
    """`_blocks`, each in its basis."""
    for block, terms in _blocks(group, chosen):
        if block not in bases:
            yield block, terms
            continue
        (left, right), first = bases[block], terms[0]
        assert isinstance(first, Product)
        (_, height, width), positions = first.folding.matrices, first.right.shape[2]
        is_small = height * width <= _LARGEST and left is not None and right is not None
        if is_small and (positions or math.inf) * (height**2 + width**2) > height * width * (
            height + width
        ):
            yield block, [Explicit(ops.einsum("bmpq,mpr,mqs->bmrs", _formed(terms), left, right))]
        else:
            yield block, [_times(term, left, right) for term in terms]


def _times(term: Any, left: Tensor | None, right: Tensor | None) -> Product:
    def times(values: Tensor, basis: Tensor | None) -> Tensor:
        return values if basis is None else ops.einsum("bmtp,mpq->bmtq", values, basis)

    return dataclasses.replace(term, left=times(term.left, left), right=times(term.right, right))


def _formed(terms: list[Term]) -> Tensor:
    return functools.reduce(ops.add, [term.each() for term in terms])


def _is_outer(terms: list[Any]) -> bool:
    """Whether each row's matrices are outer products, whose squares are those of their factors."""
    [first, *others] = terms
    return (
        not others
        and isinstance(first, Product)
        and not first.is_lookup
        and first.left.shape[2] == 1
    )


def _is_lookup(terms: list[Any]) -> bool:
    return len(terms) == 1 and isinstance(terms[0], Product) and terms[0].is_lookup


def _lookup_squares(term: Any) -> Tensor:
    """What each position adds to the squares of its token, which may be at several."""
    is_same = ops.cast(term.left[..., None] == term.left[:, :, None], term.right.dtype)
    return ops.matmul(is_same, term.right) * term.right


def _sum_of_squares(terms: list[Any]) -> Tensor:
    first = terms[0]
    if _is_outer(terms):
        return ops.einsum(
            "bmp,bmq->mpq", *(ops.square(v[:, :, 0]) for v in (first.left, first.right))
        )
    if _is_lookup(terms):
        ones = Factors(ops.ones(ops.shape(first.left)[:1]), are_finite=True)
        return dataclasses.replace(first, right=_lookup_squares(first)).total(ones)
    if not _is_large(terms):
        return ops.sum(ops.square(_formed(terms)), axis=0)
    start = ops.zeros(first.folding.matrices, first.right.dtype)
    return _in_turn(terms, lambda _, each, total: total + ops.square(each[0]), start)


def _squared_norms(terms: list[Any], scale: Tensor | None) -> Tensor:
    first = terms[0]
    if _is_outer(terms):
        left, right = (ops.square(v[:, :, 0]) for v in (first.left, first.right))
        left = (
            ops.sum(left, -1, keepdims=True)
            if scale is None
            else ops.einsum("bmp,mpq->bmq", left, scale)
        )
        return ops.sum(left * right, axis=(1, 2))
    if _is_lookup(terms):
        scales = 1.0 if scale is None else ops.take(scale[0], first.left, axis=0)
        return ops.sum(_lookup_squares(first) * scales, axis=(1, 2, 3))
    factor = 1.0 if scale is None else scale
    return _by_row(terms, lambda each: ops.sum(ops.square(each) * factor, (1, 2, 3))[:, None], 1)[
        :, 0
    ]


def _inner(term: Any, queries: Tensor) -> Tensor:
    """Of shape (rows, queries)."""
    if _is_outer([term]):
        left, right = (ops.swapaxes(v[:, :, 0], 0, 1) for v in (term.left, term.right))
        return ops.transpose(ops.sum(ops.matmul(left, queries) * right, axis=(1, 3)))
    if _is_lookup([term]):
        found = ops.take(queries[:, 0], term.left[:, 0], axis=1)
        return ops.einsum("nbtq,btq->bn", found, term.right[:, 0])
    size = math.prod(queries.shape[1:])
    flat = ops.reshape(queries, (-1, size))
    inner = lambda each: ops.einsum("bi,ni->bn", ops.reshape(each, (-1, size)), flat)  # noqa: E731
    return _by_row([term], inner, ops.shape(queries)[0])


def _is_large(terms: list[Any]) -> bool:
    return isinstance(terms[0], Product) and math.prod(terms[0].folding.matrices) > _LARGEST


def _by_row(terms: list[Any], function: Callable[[Tensor], Tensor], width: Any) -> Tensor:
    """`function` of the formed gradients, which gives `width` numbers for each row."""
    if not _is_large(terms):
        return function(_formed(terms))
    rows = ops.shape(terms[0].right)[0]

    def put(index: Any, each: Tensor, found: Tensor) -> Tensor:
        return ops.where(ops.equal(ops.arange(rows), index)[:, None], function(each), found)

    return _in_turn(terms, put, ops.zeros((rows, width), terms[0].right.dtype))


def _in_turn(terms: list[Any], function: Callable[..., Tensor], start: Tensor) -> Tensor:
    """Folds `function(index, that row's gradient, result)` over the rows."""

    def turn(index: Any, result: Tensor) -> Tensor:
        return function(index, _formed([term.row(index) for term in terms]), result)

    return ops.fori_loop(0, ops.shape(terms[0].right)[0], turn, start)
