"""The autograd nodes whose backward pass calls Python."""

import contextvars
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import keras
import torch

from keras_extgrad.compat import keras as private
from keras_extgrad.compat.torch import forward_level, tensor_version, transform_level
from keras_extgrad.values.types import Native, Tensor, Tensors

from .. import errors, interface


def detach(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def version(value: Any) -> int:
    """How often `value` has been written to, or -1 if no one counts."""
    is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
    return tensor_version(value) if is_counted else -1


class _Overwritten(torch.Tensor):
    """Stands for a tensor whose values have changed since it was saved. It keeps the shape."""

    _HARMLESS = ("__get__", "__len__", "clone", "detach", "is_complex", "is_floating_point", "to")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.zeros_like, torch.ones_like):
            return function(args[0].as_subclass(torch.Tensor), **kwargs or {})
        if getattr(function, "__name__", None) in cls._HARMLESS:
            return super().__torch_function__(function, types, args, kwargs)
        raise errors.Overwritten(
            "A hook or a backward pass reads a tensor of the forward pass that has since been "
            "changed in place. Write `x = x + y` for `x += y`, and avoid `inplace=True`."
        )


def _prepare(node: Any, saved: Tensors, backward: interface.Backward) -> None:
    node.set_materialize_grads(False)
    # `save_for_backward` would refuse a later `x += y` even if nothing reads the old values.
    node.kept, node.derivative = list(zip(saved, map(version, saved), strict=True)), backward
    node.home = private.thread_state(), private.torch_device(), contextvars.copy_context()


@torch.compiler.disable
def _pull(node: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    count = len(node.needs_input_grad)
    if not any(map(torch.is_tensor, gradients)):
        return (None,) * count
    saved = [v if version(v) == then else v.as_subclass(_Overwritten) for v, then in node.kept]
    found = None, *_at_home(node, saved, list(gradients))
    return found + (None,) * (count - len(found))


def _at_home(node: Any, saved: Tensors, gradients: Tensors) -> Tensors:
    """Runs the derivative on the device of the forward pass, and with what its thread knew.

    A `loss.backward()` of the user's own reaches an accelerator's nodes in another thread.
    """
    thread, device, context = node.home
    if thread is private.thread_state() and device == private.torch_device():
        return node.derivative(saved, gradients)
    with private.as_in_thread(thread), keras.device(device):
        if thread is private.thread_state():
            return node.derivative(saved, gradients)
        return context.copy().run(node.derivative, saved, gradients)


class Attached(torch.autograd.Function):
    """`Autodiff.attach`."""

    @staticmethod
    def forward(node: Any, parts: tuple[Tensors, Tensors, interface.Backward], *inputs: Any) -> Any:
        outputs, saved, backward = parts
        _prepare(node, saved, backward)
        return tuple(map(operator.methodcaller("detach"), outputs))

    backward = staticmethod(_pull)


@dataclasses.dataclass(frozen=True)
class _Rule:
    values: int
    extras: int
    backward: interface.Backward
    on_tangent: Callable[[], None]


class _Transformable(torch.autograd.Function):
    """An identity in the slower form that forward mode and `torch.func` need."""

    @staticmethod
    def forward(rule: _Rule, *inputs: Native) -> Any:
        return tuple(value.clone() for value in inputs[: rule.values])

    @staticmethod
    def setup_context(node: Any, inputs: Any, output: Any) -> None:
        node.rule = rule = inputs[0]
        _prepare(node, inputs[1 + rule.values + rule.extras :], rule.backward)

    backward = staticmethod(_pull)

    @staticmethod
    def jvp(node: Any, _: Any, *tangents: Tensor) -> Any:
        node.rule.on_tangent()
        return tangents[: node.rule.values]

    @staticmethod
    def vmap(info: Any, dims: Any, rule: _Rule, *inputs: Native) -> Any:
        batched = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(inputs, dims[1:], strict=True)
        ]
        return _Transformable.apply(rule, *batched), (0,) * rule.values


def identity(
    values: Tensors,
    extras: Tensors,
    saved: Tensors,
    backward: interface.Backward,
    on_tangent: Callable[[], None],
) -> Tensors:
    if transform_level() is None and forward_level() < 0:
        return list(Attached.apply((values, saved, backward), *values, *extras))
    rule = _Rule(len(values), len(extras), backward, on_tangent)
    return list(_Transformable.apply(rule, *values, *extras, *saved))
