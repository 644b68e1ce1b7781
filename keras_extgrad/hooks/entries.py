"""The real numbers in a gradient, whether it is dense, ragged, sparse or complex."""

from keras import ops

from keras_extgrad import backend
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import tensors
from keras_extgrad.values.structure import present
from keras_extgrad.values.types import Tensor


def magnitudes(tensor: Tensor) -> Tensor:
    """A dense, real tensor that has the norm and the zeros of `tensor`."""
    entries = backend.values.entries(tensor)
    return ops.abs(entries) if tensors.is_complex(entries) else entries


def by_row(tensor: Tensor) -> Tensor:
    """The same, with the rows of `tensor`."""
    if backend.values.entries(tensor) is not tensor:
        tensor = ops.convert_to_tensor(tensor, sparse=False, ragged=False)
    return magnitudes(tensor)


def check_dense_and_real(hook: GradientHook) -> None:
    """Raises unless the hook's sites carry only such floats."""
    assert hook.spec is not None
    for name, specs in hook.spec.sites.items():
        for spec in present(tensors.floats_of(specs)):
            if kinds := [*tensors.layout_of(spec), *["complex"] * tensors.is_complex(spec)]:
                raise ValueError(
                    f"Hook '{hook.name}' needs dense real tensors, but '{name}' carries a "
                    f"{kinds[0]} one. Use a site before or after it."
                )
