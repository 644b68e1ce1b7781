"""Differentiation with `torch.autograd`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch

from keras_extgrad import private
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Nested, Tensor, Tensors

from .. import interface
from . import randomness
from .values import version


def _detach(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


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
        raise ValueError(
            "A hook or a backward pass reads a tensor of the forward pass that has since been "
            "changed in place. Write `x = x + y` for `x += y`, and avoid `inplace=True`."
        )


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(node: Any, parts: tuple[Tensors, Tensors, interface.Backward], *inputs: Any) -> Any:
        outputs, saved, node.derivative = parts
        node.set_materialize_grads(False)
        # `save_for_backward` would refuse a later `x += y` even if nothing reads the old values.
        node.kept = [(value, version(value)) for value in saved]
        return tuple(map(_detach, outputs))

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        if all(gradient is None for gradient in gradients):
            return (None,) * len(node.needs_input_grad)
        saved = [v if version(v) == then else v.as_subclass(_Overwritten) for v, then in node.kept]
        return None, *node.derivative(saved, list(gradients))


def _leaves(results: Tensors, stop: interface.Backward | None = None) -> Tensors:
    """The tensors in which a gradient of `results` would end, short of nodes that run `stop`."""
    results = [value for value in results if getattr(value, "requires_grad", False)]
    leaves = {id(value): value for value in results if value.grad_fn is None}
    waiting, seen = [value.grad_fn for value in results], {None}
    while waiting:
        node = waiting.pop()
        if node in seen or (stop is not None and getattr(node, "derivative", None) == stop):
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves[id(node.variable)] = node.variable
        waiting += [earlier for earlier, _ in node.next_functions]
    return list(leaves.values())


def _is_plain_float(value: Tensor) -> bool:
    return type(value) is torch.Tensor and value.is_floating_point()


class _ForwardScope(interface.ForwardScope):
    def stored(self, value: Tensor) -> Tensor:
        return value.detach().clone()


class _FirstPass(interface.FirstPass):
    """Lets the pass build its graph, which shows what it read, and which then is dropped."""

    def __init__(self, subject: str, layer: keras.Layer) -> None:
        super().__init__(subject, layer)
        self._draws = randomness.Draws(subject)
        # A wrapped module keeps its statistics in buffers, which Keras knows nothing of.
        parts = private.sublayers(layer, recursive=True)
        modules = [p.module for p in parts if isinstance(p, keras.layers.TorchModuleWrapper)]
        buffers = {id(buffer): buffer for module in modules for buffer in module.buffers()}
        self._buffers = [(buffer, buffer.clone()) for buffer in buffers.values()]

    def watching(self) -> AbstractContextManager[Any]:
        return self._draws.recording()

    def cut(self, value: Tensor) -> Tensor:
        return _Attached.apply(([value], [], self.refuse), value)[0]

    def is_closed(self, results: Tensors, weights: Tensors) -> bool:
        known = set(map(id, weights))
        return self._draws.can_repeat and known.issuperset(map(id, _leaves(results, self.refuse)))

    def undo(self) -> None:
        self._draws.undo()
        self._rewind_buffers()

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        later = [(buffer, buffer.data) for buffer, _ in self._buffers]
        self._rewind_buffers()
        try:
            with self._draws.repeating():
                yield
        finally:
            for buffer, value in later:
                buffer.data = value

    def _rewind_buffers(self) -> None:
        for buffer, value in self._buffers:
            buffer.data = value.clone()


class Autodiff(interface.Autodiff):
    pullbacks_nest = False
    scope = _ForwardScope
    first_pass = _FirstPass

    def vjp(
        self, function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
    ) -> tuple[Tensors, interface.Pullback]:
        # A wrapped torch.nn.Module reads its parameters directly, so they have to stay themselves.
        sources = [
            primal
            if isinstance(primal, torch.nn.Parameter) and primal.requires_grad
            else primal.detach().requires_grad_()
            for primal in primals
        ]
        with torch.enable_grad():
            targets, results = function(sources)

        def pullback(seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
            pairs = zip(targets, seeds, strict=True)
            seeded = [(t, seed) for t, seed in pairs if seed is not None and t.requires_grad]
            if not seeded or not wanted:
                return [None] * len(wanted)
            outputs, gradients = zip(*seeded, strict=True)
            inputs = [sources[index] for index in wanted]
            options = {"retain_graph": keep, "allow_unused": True}
            frozen = [source.requires_grad_() for source in inputs if not source.requires_grad]
            try:
                return list(torch.autograd.grad(outputs, inputs, gradients, **options))
            finally:
                for source in frozen:  # Its layer was frozen after the forward pass.
                    source.requires_grad_(False)

        return list(map(_detach, results)), pullback

    def attach(
        self, inputs: Tensors, outputs: Tensors, saved: Tensors, backward: interface.Backward
    ) -> Tensors:
        return list(_Attached.apply((outputs, saved, backward), *inputs))

    def detach(self, value: Tensor) -> Tensor:
        return _detach(value)

    def unrecorded(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def may_differentiate(self, training: bool) -> bool:
        return torch.is_grad_enabled()

    def rewound(self, held: state.Values, direct: Sequence[keras.Variable]) -> state.Scope:
        # `keras.remat` reads a weight again in the backward pass, and must find it as it was.
        return state.Rewound(
            (v, torch.nn.Parameter(x) if v.trainable and _is_plain_float(x) else x) for v, x in held
        )

    def find_sources(self, function: Callable[[], Nested]) -> tuple[Nested, Tensors]:
        with torch.enable_grad():
            result = function()
        return result, _leaves(structure.flatten(result)[0])

    def as_variable(self, value: Any) -> keras.Variable | None:
        is_variable = isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad
        return private.variable_around(value, "parameter") if is_variable else None

    def random_state(self) -> Callable[[], AbstractContextManager[Any]]:
        return randomness.random_state()
