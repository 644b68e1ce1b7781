"""Hooks on any Keras model, under a training loop that knows nothing of them."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.attached.attachment import Attachment
from keras_extgrad.attached.backends import framework
from keras_extgrad.core import interception
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.protocol.hook import GradientHook, as_hooks
from keras_extgrad.values import foreign


class Attached:
    """The handle that `attach` gives. As a context manager, it removes the hooks at its end."""

    _attachment: Attachment
    _model: keras.Model

    @backend.compiler.plain
    def remove(self) -> None:
        """Takes the hooks off. They still act in the backward pass of calls made before."""
        self._attachment.stop()

    def logs(self, *, reset: bool = False) -> dict[str, float]:
        """The means of what the hooks have logged since `attach`, or in `fit`, in this epoch.

        Args:
            reset: Whether the next call is to start from here.
        """
        found = self._attachment.logs.read()
        if reset:
            self._attachment.logs.reset()
        return found

    def __enter__(self) -> "Attached":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.remove()
        if error is None and not self._attachment.is_own:
            self._attachment.check_sites()
            self._attachment.check_updated()


@backend.compiler.plain
def attach(
    model: keras.Model,
    hooks: GradientHook | Sequence[GradientHook] | None = None,
    *,
    optimizer: Any = None,
) -> Attached:
    """Puts hooks on a model in place. They act in every backward pass that comes through.

    ```python
    attached = kx.attach(vae, [kx.Scale(0.1, at="z_mean"), kx.Monitor()])
    vae.fit(x)  # its own `train_step`, unedited
    attached.remove()
    ```

    `fit` notices by itself, and so does a function that you have compiled. Attached hooks are not
    saved with the model.

    Args:
        model: Any Keras model.
        hooks: A `GradientHook` or a list of them. Leave it out for an `ExtGradModel`'s own, as in
            `with kx.attach(self):` around the forward calls of a `train_step`.
        optimizer: An optimizer of Keras or of `torch.optim`, or several, at whose step the hooks
            see the weight gradients and update. It also counts `ctx.step`. If the model is compiled
            or holds an optimizer, the default is any that updates its weights.
    """
    foreign.refuse(model, "attach")
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`attach` takes a Keras model, but got {model!r}. Put a single layer in a "
            "`keras.Sequential`, and call that or the layer."
        )
    optimizers = _as_optimizers(optimizer)
    if hooks is not None:
        attachment = Attachment(model, _unused(as_hooks(hooks), model))
    elif isinstance(model, ExtGradModel):
        attachment = model._own_attachment()
    else:
        raise TypeError(
            f"`attach` got no hooks, and model '{model.name}' is no ExtGradModel that would have "
            "its own. Pass them: `kx.attach(model, [kx.Monitor()])`."
        )
    attachment.given = optimizers
    others = [one for one in optimizers if not isinstance(one, keras.Optimizer)]
    if others and not attachment.has_updated:
        attachment.clock.start_at(max(map(framework.steps_taken, others)))
    attachment.start()
    handle = Attached()
    handle._attachment, handle._model = attachment, model
    return handle


def _as_optimizers(value: Any) -> list[Any]:
    found = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    for optimizer in found:
        if not (isinstance(optimizer, keras.Optimizer) or framework.is_own_optimizer(optimizer)):
            raise TypeError(
                "`optimizer` must be a Keras optimizer, or on PyTorch one of `torch.optim`, but "
                f"is a {type(optimizer).__name__}. With any other, leave it out: hooks at sites "
                "still work."
            )
    return found


def _unused(hooks: tuple[GradientHook, ...], model: keras.Model) -> tuple[GradientHook, ...]:
    holders = [*interception.subscribers_of(model), *[model] * isinstance(model, ExtGradModel)]
    present = [hook for holder in holders for hook in holder.hooks]
    for hook in hooks:
        if any(hook is other for other in present):
            raise ValueError(
                f"Hook '{hook.name}' is on model '{model.name}' already, and would run twice. "
                "Remove it first. For an ExtGradModel's own hooks, write `kx.attach(model)`."
            )
    return hooks
