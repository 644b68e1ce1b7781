"""PyTorch: autograd, run operation by operation."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

from keras_extgrad import private

from . import interface
from .interface import *  # noqa: F403
from .interface import Backward, Pullback, Tensors

COMPILES = False
PULLBACKS_NEST = False
WRITES_IN_PLACE = True


def vjp(
    function: Callable[[Tensors], tuple[Tensors, Tensors]], primals: Tensors
) -> tuple[Tensors, Pullback]:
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
        return list(
            torch.autograd.grad(outputs, inputs, gradients, retain_graph=keep, allow_unused=True)
        )

    return _detach(results), pullback


def _detach(values: Tensors) -> Tensors:
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]


class _Overwritten(torch.Tensor):
    """Stands for a tensor whose values have changed since it was saved. It keeps the shape."""

    _HARMLESS = ("__get__", "__len__", "clone", "detach", "is_floating_point", "to")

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
    def forward(node: Any, parts: tuple[Tensors, Tensors, Backward], *inputs: Any) -> Any:
        outputs, saved, node.derivative = parts
        node.set_materialize_grads(False)
        # `save_for_backward` would refuse a later `x += y` even if nothing reads the old values.
        node.kept = [(value, version(value)) for value in saved]
        return tuple(_detach(outputs))

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        if all(gradient is None for gradient in gradients):
            return (None,) * len(node.needs_input_grad)
        saved = [v if version(v) == then else v.as_subclass(_Overwritten) for v, then in node.kept]
        return None, *node.derivative(saved, list(gradients))


def attach(inputs: Tensors, outputs: Tensors, saved: Tensors, backward: Backward) -> Tensors:
    return list(_Attached.apply((outputs, saved, backward), *inputs))


def constant(function: Callable[[Tensors], Tensors], arguments: Tensors) -> Tensors:
    with torch.no_grad():
        return _detach(function(_detach(arguments)))


def is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def may_differentiate() -> bool:
    return torch.is_grad_enabled()


def hold(value: Any, *, copy: bool) -> Any:
    return value.detach().clone() if copy else value


def copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def version(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else -1


def random_state() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    # Keras's Dropout draws from PyTorch's generators unless it was given a seed.
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [generator.get_state() for generator in generators]

    @contextlib.contextmanager
    def rewound() -> Iterator[None]:
        later = [generator.get_state() for generator in generators]
        try:
            list(map(torch.Generator.set_state, generators, states))
            yield
        finally:
            list(map(torch.Generator.set_state, generators, later))

    return rewound


optimize = torch.no_grad()(interface.optimize)


def watches(layer: keras.Layer) -> bool:
    forward = layer._forward_hooks or layer._forward_pre_hooks
    return bool(forward or layer._backward_hooks or layer._backward_pre_hooks)


# Every step needs the next four, and Keras's versions would take a tenth of a small model's step.
ones_like = torch.ones_like


def scalar(value: Any) -> Any:
    return torch.scalar_tensor(value, dtype=torch.float32)


def count(variable: keras.Variable) -> None:
    if private.stateless_scope() is not None:
        return interface.count(variable)
    private.stored_value(variable).add_(1)


def add_to_mean(mean: keras.metrics.Mean, value: Any, weight: Any) -> None:
    is_plain = isinstance(value, torch.Tensor) and not value.ndim and weight is not None
    if not is_plain or private.stateless_scope() is not None:
        return interface.add_to_mean(mean, value, weight)
    total = private.stored_value(mean.total)
    total.add_(value.detach().to(total) * weight)
    private.stored_value(mean.count).add_(weight)


class Trainer(interface.Trainer):
    jit_compile: bool

    def make_train_function(self, force: bool = False) -> None:
        super().make_train_function(force)  # type: ignore[misc]
        if getattr(self, "ddp_model", None) is not None:
            self.train_function = None
            raise ValueError(
                "A `torch.distributed` process group is open, but ExtGradModel does not average "
                "gradients over processes on the PyTorch backend, as stock `fit` would. Use one "
                "process, or another backend."
            )

    def _first_batch(self, iterator: Any) -> Any:
        # A data loader draws a seed when it starts, which must happen as often as in stock Keras.
        with contextlib.nullcontext() if private.has_unbuilt_parts(self) else random_state()():
            return super()._first_batch(iterator)

    def _guard(self, function: Callable[..., Any], *, uses_host: bool) -> Callable[..., Any]:
        if self.jit_compile:
            raise ValueError(
                "ExtGradModel cannot run under torch.compile, which `jit_compile=True` asks for on "
                "the PyTorch backend. Compile with `jit_compile=False` or 'auto'."
            )
        if keras.distribution.distribution() is not None:
            raise ValueError(
                "ExtGradModel does not support `keras.distribution` on the PyTorch backend. "
                "Use one device, or the JAX backend."
            )
        return function
