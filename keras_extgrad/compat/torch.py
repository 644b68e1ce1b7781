"""Every private PyTorch name that the package relies on.

It imports nothing of Keras, since a PyTorch split server runs without. `tests/compat/test_torch.py`
uses each name on the installed PyTorch.
"""

import functools
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.utils import checkpoint

from keras_extgrad import _naming_versions
from keras_extgrad.compat import code

with _naming_versions():
    from torch._C import _functorch
    from torch._functorch import eager_transforms, pyfunctorch
    from torch.utils import _python_dispatch

    # The level of the innermost running transformation of `torch.func`, or `None` outside all.
    transform_level: Callable[[], int | None] = _functorch.maybe_current_level
    # A context in which the running transformations wrap no tensor.
    without_transforms = pyfunctorch.temporarily_clear_interpreter_stack
    # With `True`, a context in which `requires_grad_()` works under a transformation.
    allowing_requires_grad = eager_transforms.enable_inplace_requires_grad

    DispatchMode = _python_dispatch.TorchDispatchMode
    without_dispatch_modes = _python_dispatch._disable_current_modes

    # `torch.backends` has no setter for all of oneDNN: the one by that name sets the root.
    get_precision = torch._C._get_fp32_precision_getter
    set_precision = torch._C._set_fp32_precision_setter

# The next three run in every step, so they are made of built-ins and add no Python call.

# The level of the innermost `forward_ad.dual_level`, which is negative outside forward mode.
forward_level: Callable[[], int] = functools.partial(
    getattr, torch.autograd.forward_ad, "_current_level"
)
# How often a tensor has been changed in place. It raises for a tensor of `inference_mode`.
tensor_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
# The tables of the forward and backward hooks that a module has itself.
module_hooks: Callable[[torch.nn.Module], tuple[dict[int, Any], ...]] = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)

# The code that is running while a reentrant checkpoint calls its function, and while any does.
checkpoint_replacers: frozenset[CodeType] = code.of(checkpoint.CheckpointFunction.forward)
checkpoint_repeaters: frozenset[CodeType] = code.of(checkpoint.checkpoint)


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which `module` keeps its own parameters. Writing to it replaces them."""
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which `module` keeps its own buffers. Writing to it replaces them."""
    return module._buffers


def has_saved_tensor_hooks() -> bool:
    """Whether something takes what autograd saves, as a checkpoint that is not reentrant does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


@functools.cache
def takes_generator(packet: Any) -> bool:
    """Whether an operation, such as `torch.ops.aten.rand`, has an overload with a generator."""
    return any("Generator" in str(getattr(packet, name)._schema) for name in packet.overloads())


def collectives_so_far(group: Any) -> int:
    """A number that grows with each collective operation of a process group."""
    return group._get_sequence_number_for_group()


def is_wrapped(value: Any) -> bool:
    """Whether it is a tensor of a transformation, or of a batched backward pass."""
    return isinstance(value, torch.Tensor) and (
        _functorch.is_functorch_wrapped_tensor(value) or _functorch.is_legacy_batchedtensor(value)
    )


def unwrap(value: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The ordinary tensor in a wrapped one, and which of its axes the wrapped one shows."""
    axes = list(range(value.ndim))
    while _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_batchedtensor(value):
            mapped = _functorch.maybe_get_bdim(value)
            axes = [axis + (axis >= mapped) for axis in axes]
        value = _functorch.get_unwrapped(value)
    if _functorch.is_legacy_batchedtensor(value):  # That of `is_grads_batched=True`.
        value, axes = torch._remove_batch_dim(value, 1, 1, 0), [axis + 1 for axis in axes]
    return value, axes
