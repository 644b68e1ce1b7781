"""Which training examples lower a query's loss, and the Fisher matrix that weighs them."""

import functools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import autodiff
from keras_extgrad.curvature import blocks, labels, subject
from keras_extgrad.curvature.blocks import Bases, Block
from keras_extgrad.curvature.subject import Examples
from keras_extgrad.model.run import Data
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.arguments import check_flags
from keras_extgrad.values.types import Tensor

# The default damping, as a share of a block's mean eigenvalue (Grosse et al., 2023).
_DAMPING = 0.1
# The most numbers of the queries' gradients to hold. Further queries take another pass.
_MOST_HELD = 2**28


def influence(
    model: keras.Model,
    train: Any,
    queries: Any = None,
    *,
    curvature: str | None = "ekfac",
    damping: float | None = None,
    empirical: bool = False,
    weights: Any = None,
    batch_size: int = 32,
    seed: int | None = None,
    verbose: int | str = "auto",
) -> np.ndarray:
    """Each query's gradient, times the inverse curvature, times each training example's gradient.

    A positive entry means that training on the example lowers the query's loss. The gradients are
    those of each example's own loss, in inference mode and with no gradient hook. Nothing changes.

    Args:
        model: Any compiled Keras model.
        train: `(x, y)`, `(x, y, sample_weight)`, or a dataset that keeps its order.
        queries: The same. Without them, the result is each training example's influence on itself.
        curvature: The approximation of the Fisher matrix of `train`: `"ekfac"` (George et al.,
            2018), `"diagonal"`, or `None` for plain inner products. With EK-FAC, the weights of
            your own layers and subclasses get a diagonal.
        damping: What is added to its eigenvalues. The default is a tenth of their mean in each
            layer.
        empirical: Whether that matrix takes the given labels, and not ones drawn from the model.
        weights: Trainable weights, layers, a name or a glob of either, or a list. The default
            is all.
        batch_size: The rows in a batch of arrays.
        seed: Makes the drawn labels the same in each call. The default follows `set_random_seed`.
        verbose: 0 for no progress bars.

    Returns:
        An array of shape `(queries, train)`, or `(train,)`.
    """
    if curvature not in ("ekfac", "diagonal", None):
        raise ValueError(f"`curvature` is {curvature!r}. Use 'ekfac', 'diagonal' or None.")
    if damping is not None and not (isinstance(damping, numbers.Real) and 0 < damping < math.inf):
        raise ValueError(f"`damping` must be a positive number or None, but is {damping!r}.")
    own = subject.of(model, "influence")
    train = Examples(own, train, "train", batch_size, verbose)
    train.check_order(is_repeated=True)
    if queries is not None:
        queries = Examples(own, queries, "queries", batch_size, verbose)
        queries.check_order(is_repeated=False)
    passes = _Passes(own, weights, seed, empirical=empirical, folds=True)
    bases = passes.bases(train) if curvature == "ekfac" else {}
    means = {} if curvature is None else passes.mean_squares(train, bases)
    scales = {block: _inverse(values, damping) for block, values in means.items()}

    dtype = tensors.floatx_for(own.trainable_weights)
    if queries is None:
        found = passes.over(train, blocks.own_products, bases, scales, ops.zeros((), dtype))
        return np.concatenate(list(map(ops.convert_to_numpy, found)))
    rows = []
    for count, held in _held(passes.over(queries, blocks.scaled, bases, scales)):
        found = passes.over(train, blocks.products, bases, held, ops.zeros((count,), dtype))
        rows.append(np.concatenate([ops.convert_to_numpy(part).T for part in found], axis=1))
    return rows[0] if len(rows) == 1 else np.concatenate(rows)


def fisher(
    model: keras.Model,
    data: Any,
    *,
    empirical: bool = False,
    weights: Any = None,
    batch_size: int = 32,
    seed: int | None = None,
    verbose: int | str = "auto",
) -> list[np.ndarray]:
    """The diagonal of the Fisher matrix: the mean square of the examples' gradients.

    The arguments are those of `influence`. Each example gets one label that is drawn from the
    model's prediction, which takes a cross-entropy, a squared error or a Poisson loss.

    Returns:
        One array for each trainable weight, or for each that `weights` picks, in its order.
    """
    own = subject.of(model, "fisher")
    passes = _Passes(own, weights, seed, empirical=empirical, folds=False)
    means = passes.mean_squares(Examples(own, data, "data", batch_size, verbose), {})
    found = {b.weight: v if b.folding is None else b.folding.unfold(v) for b, v in means.items()}
    chosen = [(place, own.trainable_weights[place]) for place, _ in passes.choice]
    return [
        ops.convert_to_numpy(found[place]).reshape(w.shape)
        if place in found
        else np.zeros(w.shape, w.dtype)
        for place, w in chosen
    ]


class _Passes:
    """Passes over data, for some weights of a model."""

    def __init__(
        self, model: Any, weights: Any, seed: int | None, *, empirical: bool, folds: bool
    ) -> None:
        check_flags(empirical=empirical)
        self._model, self._weights, self._is_empirical, self._folds = (
            model,
            weights,
            empirical,
            folds,
        )
        self._seed = np.random.randint(2**31) if seed is None and not empirical else seed
        self._kinds: dict[int, Block] = {}

    @functools.cached_property
    def choice(self) -> blocks.Choice:
        """It is first asked for when a batch has built the model."""
        places = subject.chosen(self._model, self._weights)
        return blocks.choice(self._model, places, folds=self._folds)

    def over(self, batches: Iterable[Data], function: Any, *args: Any) -> Iterator[Any]:
        """What a function of `blocks` gives for each group of rows."""
        for batch in batches:
            if "choice" not in vars(self):
                subject.prepare(self._model, batch)
            if batch[1] is None and not self._model._hookset.has_own_loss:
                raise ValueError(
                    "An example's gradient needs its label. Pass the data as a tuple `(x, y)`."
                )
            yield from subject.reduced(self._model, batch, function, self.choice, *args)

    def bases(self, data: Examples) -> Bases:
        """The eigenvectors of each linear layer's two factors."""

        def eigenvectors(factor: Tensor) -> Tensor:
            values = _finite(ops.convert_to_numpy(factor)).astype("float64")
            return tensors.cast(np.linalg.eigh(values)[1], tensors.dtype_of(factor))

        sums = self._sum(self.over(self._labelled(data, 0), blocks.factors))
        return structure.map_tensors(eigenvectors, sums)

    def mean_squares(self, data: Examples, bases: Bases) -> dict[Block, Tensor]:
        """Those of the gradients' entries in `bases`: the eigenvalues that fit those best."""
        sizes: list[int] = []

        def counted() -> Iterator[Data]:
            for batch in self._labelled(data, 1):
                sizes.append(len(structure.present(batch[0])[0]))
                yield batch

        sums = self._sum(self.over(counted(), blocks.squares, bases))
        return {block: _finite(total) / sum(sizes) for block, total in sums.items()}

    def _labelled(self, data: Examples, turn: int) -> Iterable[Data]:
        return (
            data if self._is_empirical else labels.drawn(self._model, data, [self._seed or 0, turn])
        )

    def _sum(self, parts: Iterable[dict[Block, Any]]) -> dict[Block, Any]:
        total: dict[Block, Any] = {}
        for part in parts:
            for block, value in part.items():
                if self._kinds.setdefault(block.weight, block) != block:
                    raise ValueError(
                        f"Some examples use '{self._model.trainable_weights[block.weight].path}' "
                        "as a linear layer does, and some otherwise. Leave it out of `weights`."
                    )
                total[block] = (
                    structure.map_tensors(autodiff.add, total[block], value)
                    if block in total
                    else value
                )
        return total


def _finite(values: Any) -> Any:
    if not ops.all(ops.isfinite(values)):
        raise ValueError(
            "An example's gradient is not finite, so there is no Fisher matrix. "
            "`ExtGradModel.gradient_norms` shows which one."
        )
    return values


def _inverse(values: Tensor, damping: float | None) -> Tensor:
    damped = values + (_DAMPING * ops.mean(values) if damping is None else float(damping))
    return ops.divide_no_nan(ops.ones_like(damped), damped)


def _held(parts: Iterable[tuple[Tensor, dict[Block, Tensor]]]) -> Iterator[tuple[int, Any]]:
    """Joins the queries' gradients, as many at a time as may be held, and gives their number."""
    waiting, size = [], 0
    for part in parts:
        waiting.append(part)
        size += sum(math.prod(values.shape) for values in part[1].values())
        if size >= _MOST_HELD:
            yield _joined(waiting)
            size = 0
    if waiting:
        yield _joined(waiting)


def _joined(parts: list[tuple[Tensor, dict[Block, Tensor]]]) -> tuple[int, Any]:
    """It empties `parts`. Rows that have not reached a block get zeros."""
    counts, found = [len(rows) for rows, _ in parts], {}
    for block, like in {b: values for _, own in parts for b, values in own.items()}.items():
        found[block] = ops.concatenate(
            [
                own.pop(block) if block in own else ops.zeros((count, *like.shape[1:]), like.dtype)
                for count, (_, own) in zip(counts, parts, strict=True)
            ]
        )
    parts.clear()
    return sum(counts), found
