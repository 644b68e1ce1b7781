"""Differentiation with `torch.autograd`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch
from torch.nn import attention

from keras_extgrad import pytorch
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import torch as private_torch
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Native, Same, Tensor, Tensors

from .. import interface
from . import nodes, outside, randomness


def _leaves(results: list[Native], stop: interface.Backward | None = None) -> Tensors:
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


def _modules_in(layer: keras.Layer) -> list[torch.nn.Module]:
    """PyTorch's own modules, at any depth."""
    parts = layer, *private.sublayers(layer, recursive=True)
    wrappers = [part for part in parts if isinstance(part, keras.layers.TorchModuleWrapper)]
    return [module for wrapper in wrappers for module in wrapper.module.modules()]


def _is_plain_float(value: Native) -> bool:
    return type(value) is torch.Tensor and value.is_floating_point()


class _ForwardScope(interface.ForwardScope):
    def stored(self, value: Native) -> Tensor:
        return value.detach().clone()


class _FirstPass(interface.FirstPass):
    """Lets the pass build its graph, which shows what it read, and which then is dropped."""

    def __init__(self, subject: str, layer: keras.Layer) -> None:
        super().__init__(subject, layer)
        self._draws, self._has_watched = randomness.Draws(subject), False
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", torch.device(private.torch_device()).type}
            if torch.amp.is_autocast_available(kind)
        ]
        # A wrapped module keeps its statistics in buffers, which Keras knows nothing of.
        self._places = [
            (part, name)
            for part in _modules_in(layer)
            for name, _ in part.named_buffers(recurse=False, remove_duplicate=False)
        ]
        self._buffers = {id(buffer): buffer.clone() for buffer in self._present_buffers()}
        self._ids = list(map(id, self._present_buffers()))

    def _present_buffers(self) -> list[Native]:
        return [getattr(*place) for place in self._places]

    def watching(self) -> AbstractContextManager[Any]:
        self._has_watched = True
        return self._draws.recording()

    def cut(self, value: Tensor) -> Tensor:
        return nodes.Attached.apply(([value], [], self.refuse), value)[0]

    def is_closed(self, results: Tensors, weights: Tensors) -> bool:
        known = set(map(id, weights))
        return self._draws.can_repeat and known.issuperset(map(id, _leaves(results, self.refuse)))

    def undo(self) -> None:
        self._draws.undo()
        for buffer, key in zip(self._present_buffers(), self._ids, strict=True):
            buffer.data.copy_(self._buffers[key])

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        earlier = {key: value.clone() for key, value in self._buffers.items()}
        with contextlib.ExitStack() as stack:
            for place, key in zip(self._places, self._ids, strict=True):
                stack.callback(setattr, *place, getattr(*place))
                setattr(*place, earlier[key])
            for kind, dtype, is_enabled in self._autocast:
                if is_enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, is_enabled))
            with self._draws.repeating() if self._has_watched else contextlib.nullcontext():
                yield


def _sources(primals: Tensors, source: Callable[[Native], Native]) -> Tensors:
    """A wrapped torch.nn.Module reads its parameters directly, so they have to stay themselves."""
    return [
        p if isinstance(p, torch.nn.Parameter) and p.requires_grad else source(p) for p in primals
    ]


class _Gate:
    """Keeps a function's own pullback out of its inputs' history, where a weight may be too."""

    is_open = True

    def source(self, value: Native) -> Tensor:
        if not value.requires_grad:
            return value.detach().requires_grad_()
        return nodes.Attached.apply(([value], [], self._backward), value)[0]

    def _backward(self, _: Tensors, gradients: Tensors) -> Tensors:
        return gradients if self.is_open else [None]


def _pull(
    targets: list[Native],
    sources: list[Native],
    seeds: Tensors,
    wanted: Sequence[int],
    keep: bool,
    nests: bool = False,
) -> Tensors:
    pairs = zip(targets, seeds, strict=True)
    seeded = [(t, seed) for t, seed in pairs if seed is not None and t.requires_grad]
    if not seeded or not wanted:
        return [None] * len(wanted)
    outputs, gradients = zip(*seeded, strict=True)
    inputs = list(map(sources.__getitem__, wanted))
    options = {"retain_graph": keep, "create_graph": nests, "allow_unused": True}
    frozen = [source.requires_grad_() for source in inputs if not source.requires_grad]
    try:
        # An accelerator's passes would share one thread, which has none of the caller's state.
        with torch.autograd.set_multithreading_enabled(False):
            return list(torch.autograd.grad(outputs, inputs, gradients, **options))
    finally:
        for source in frozen:  # Its layer was frozen after the forward pass.
            source.requires_grad_(False)


class Autodiff(interface.Autodiff):
    pullbacks_nest = False
    replacers = private_torch.checkpoint_replacers
    repeaters = private_torch.checkpoint_repeaters
    scope = _ForwardScope
    first_pass = _FirstPass
    identity = staticmethod(nodes.identity)

    def sources(self, variables: Sequence[keras.Variable]) -> Tensors:
        read = private.stored_value if private.stateless_scope() is None else state.current
        return list(map(read, variables))

    def vjp(
        self, function: Callable[[Tensors], tuple[list[Native], list[Native]]], primals: Tensors
    ) -> tuple[Tensors, interface.Pullback]:
        sources = _sources(primals, lambda value: value.detach().requires_grad_())
        with torch.enable_grad():
            targets, results = function(sources)
        results = [value.detach() if torch.is_tensor(value) else value for value in results]
        return results, functools.partial(_pull, targets, sources)

    def twice_differentiable(self) -> AbstractContextManager[Any]:
        return attention.sdpa_kernel(attention.SDPBackend.MATH)

    def nestable_vjp(
        self, function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
    ) -> tuple[Tensors, interface.Pullback]:
        if not torch.is_grad_enabled():
            return self.vjp(function, primals)
        gate = _Gate()
        sources = _sources(primals, gate.source)
        targets, results = function(sources)

        def pullback(seeds: Tensors, wanted: Sequence[int], keep: bool) -> Tensors:
            with private.swapped(gate, is_open=False):
                return _pull(targets, sources, seeds, wanted, True, torch.is_grad_enabled())

        return results, pullback

    def grad(
        self, function: Callable[[Tensors], tuple[Tensor, Tensors]], primals: list[Native]
    ) -> tuple[Tensors, Tensors]:
        if private_torch.transform_level() is not None:
            with torch.autograd.set_multithreading_enabled(False):
                return torch.func.grad(function, has_aux=True)(primals)
        nests = torch.is_grad_enabled()
        with torch.enable_grad():
            sources = [x.clone().requires_grad_() for x in primals]
            target, results = function(sources)
        found = _pull(
            [target], sources, [torch.ones_like(target)], range(len(sources)), True, nests
        )
        pairs = zip(found, sources, strict=True)
        return [torch.zeros_like(x) if g is None else g for g, x in pairs], results

    def attach(
        self, inputs: Tensors, outputs: Tensors, saved: Tensors, backward: interface.Backward
    ) -> Tensors:
        return list(nodes.Attached.apply((outputs, saved, backward), *inputs))

    def detach(self, value: Tensor) -> Tensor:
        return nodes.detach(value)

    def release(self, value: Tensor) -> Tensor:
        return nodes.detach(value)

    def unrecorded(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def may_differentiate(self, training: bool) -> bool:
        return torch.is_grad_enabled()

    def in_inference_mode(self, model: keras.Model) -> AbstractContextManager[Any]:
        return pytorch.differentiable(_modules_in(model))

    def rewound(self, held: state.Values, direct: Sequence[keras.Variable]) -> state.Scope:
        # `keras.remat` reads a weight again in the backward pass, and must find it as it was.
        return state.Rewound(
            (v, torch.nn.Parameter(x) if v.trainable and _is_plain_float(x) else x) for v, x in held
        )

    def find_sources(self, function: Callable[[], Same]) -> tuple[Same, Tensors]:
        with torch.enable_grad():
            result = function()
        return result, _leaves(structure.flatten(result)[0])

    def full_precision(self) -> AbstractContextManager[Any]:
        return pytorch.full_precision()

    def random_state(self) -> Callable[[], AbstractContextManager[Any]]:
        return randomness.random_state()

    def withholding(self, model: keras.Model) -> AbstractContextManager[list[Any]]:
        return outside.withheld(_modules_in(model))

    def commit(self, changes: list[Any]) -> None:
        outside.commit(changes)
