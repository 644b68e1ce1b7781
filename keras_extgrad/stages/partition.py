"""Cuts an existing model into stages."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.stages import copies, cuts
from keras_extgrad.stages.backends import framework
from keras_extgrad.stages.model import PartitionedModel, on_host
from keras_extgrad.stages.stage import resolve_device
from keras_extgrad.values import foreign

_OWN_METHODS = ("call", "compute_loss", "train_step")


def partition(
    net: keras.Model,
    at: int | str | keras.Layer | Sequence[str | keras.Layer],
    devices: Sequence[str | None] | None = None,
    recompute: bool | Sequence[bool] = False,
) -> PartitionedModel:
    """Cuts a model into stages. It is left as it is, and its sites keep their names.

    ```python
    staged = kx.partition(net, at=["block2", "block5"], devices=["GPU:0", "GPU:1", "GPU:2"])
    staged = kx.partition(net, at=8, recompute=True)
    ```

    Args:
        net: A built Sequential or functional model.
        at: The layers to cut after, or their names, from the inputs to the outputs. A stage has
            the layers that its cut needs and that no earlier stage has. A number asks for that
            many stages of about equal arithmetic.
        devices: One for each stage. A variable cannot move, so the weights are then copied, and
            `copy_weights_to` writes them back. Without devices they are shared with `net`.
        recompute: Whether a stage keeps only its inputs for the backward pass: one value for all,
            or one for each stage.
    """
    graph = _graph_of(net)
    parsed = cuts.parse(at, graph)
    count = len(cuts.assign(graph, parsed))
    flags = _for_each(recompute if _is_list(recompute) else [recompute] * count, count, "recompute")
    devices = [None] * count if devices is None else devices
    resolved = list(map(resolve_device, _for_each(devices, count, "devices")))
    if any(resolved):
        framework.check_placeable(f"A stage of '{net.name}'")
        with on_host(resolved):
            graph = copies.copy_of(graph)
    options = {"dtype": net.dtype_policy, "activity_regularizer": net.activity_regularizer}
    return PartitionedModel(graph, parsed, resolved, flags, **options)


def _graph_of(net: Any) -> keras.Model:
    """An uncompiled functional model with the layers of `net`."""
    foreign.refuse(net, "partition")
    if not isinstance(net, keras.Model):
        raise TypeError(
            f"`partition` takes a Keras model, but got {net!r}. For a layer, use `Stage`."
        )
    inner = private.functional(net)
    if inner is None and isinstance(net, keras.Sequential):
        raise ValueError(
            f"Sequential model '{net.name}' has no graph to cut yet. Start it with a "
            "`keras.Input`, or call `build(input_shape)` first."
        )
    if inner is None or any(_is_own(net, method) for method in _OWN_METHODS):
        other = isinstance(getattr(net, "wrapped", None), keras.Model)
        raise ValueError(
            f"Model '{net.name}' is subclassed, so it has no graph that `partition` could cut. "
            + ("Partition `model.wrapped` and wrap the result, or wrap" if other else "Wrap")
            + " its parts in `Stage` where it makes them."
        )
    graph = keras.Model(inner.input, inner.output, name=net.name)
    if len(graph.weights) != len(net.weights):
        raise ValueError(
            f"Model '{net.name}' has {len(net.weights)} weights, but its graph uses "
            f"{len(graph.weights)}. Partition `keras.Model(net.input, net.output)` instead."
        )
    return graph


def _is_own(net: keras.Model, method: str) -> bool:
    return not getattr(type(net), method).__module__.startswith("keras.")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _for_each(values: Any, count: int, name: str) -> list[Any]:
    if not _is_list(values) or len(values) != count:
        raise ValueError(
            f"The cuts make {count} stages, but `{name}` is {values!r}. Give a list of {count}, "
            "one for each stage."
        )
    return list(values)
