"""Training that does not wait for each reply before it starts the next batch."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.model import keras_loops
from keras_extgrad.model.model import ExtGradModel
from keras_extgrad.split.client.remote import Remote


def fit_pipelined(
    model: ExtGradModel,
    x: Any,
    y: Any = None,
    *,
    depth: int = 4,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Sequence[keras.callbacks.Callback] = (),
    validation_data: Any = None,
    shuffle: bool = True,
    sample_weight: Any = None,
    steps_per_epoch: int | None = None,
) -> keras.callbacks.History:
    """Like `model.fit`, with up to `depth` batches on their way to and from the server at once.

    This changes the maths. Each gradient is exact for the weights that its forward pass saw, on
    both sides, but is applied `depth - 1` steps later. The pipeline empties at the end of each
    epoch, and `depth=1` gives the weights that `fit` does.

    The other arguments are those of `keras.Model.fit`. Each epoch reads the data from its start.

    Args:
        model: A compiled model with one `Remote`, at its output.
        depth: The most batches in flight. The client keeps a copy of its weights for each.

    Returns:
        The `History`.
    """
    remote = _remote_of(model, depth)
    data = private.data_adapter(x, y, sample_weight, batch_size, shuffle=shuffle)
    steps = steps_per_epoch or data.num_batches
    participants = *model.hooks, *keras_loops.host_users(model, ())
    own = [callback for part in participants for callback in part.callbacks()]
    listeners = keras.callbacks.CallbackList(
        sorted([*own, *callbacks], key=lambda callback: getattr(callback, "runs_last", False)),
        add_history=True,
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=steps,
    )
    model.stop_training = False
    logs: dict[str, Any] = {}
    try:
        listeners.on_train_begin()
        for epoch in range(private.take_initial_epoch(model), epochs):
            model.reset_metrics()
            data.on_epoch_begin()
            listeners.on_epoch_begin(epoch)
            batches = itertools.islice(data.get_numpy_iterator(), steps_per_epoch)
            for step, (run, sent) in enumerate(_ahead(_start(model, remote, batches), depth)):
                listeners.on_train_batch_begin(step)
                with remote._answering(sent):
                    model.apply_gradients(run.backward())
                logs = model.get_metrics_result()
                listeners.on_train_batch_end(step, logs)
                if model.stop_training:
                    break
            data.on_epoch_end()
            if validation_data is not None:
                held_out = keras.utils.unpack_x_y_sample_weight(validation_data)
                scores = model.evaluate(
                    *held_out[:2], batch_size, 0, sample_weight=held_out[2], return_dict=True
                )
                logs = {**logs, **{f"val_{name}": value for name, value in scores.items()}}
            listeners.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        if getattr(model.optimizer, "built", False):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        listeners.on_train_end(logs)
    finally:
        for part in model._host_users():
            part._on_fit_exit()
    return model.history


def _start(model: ExtGradModel, remote: Remote, batches: Iterable[Any]) -> Iterator[Any]:
    """Runs each batch's forward pass, and sends its activations."""
    sent = None
    for batch in batches:
        data = keras.utils.unpack_x_y_sample_weight(batch)
        run = model.record(*data, snapshot=True)
        mask = keras.tree.map_structure(private.get_mask, run.output)
        sent = remote._send_ahead(run.output, mask, data, sent)
        yield run, sent


def _ahead(items: Iterable[Any], count: int) -> Iterator[Any]:
    """Yields each item once `count - 1` more have been drawn."""
    drawn: collections.deque[Any] = collections.deque()
    for item in items:
        drawn.append(item)
        if len(drawn) == count:
            yield drawn.popleft()
    yield from drawn


def _remote_of(model: ExtGradModel, depth: int) -> Remote:
    remotes = [hook for hook in getattr(model, "hooks", ()) if isinstance(hook, Remote)]
    if len(remotes) != 1 or remotes[0].at or remotes[0]._link.party:
        raise ValueError(
            "`fit_pipelined` needs an ExtGradModel with one `Remote`, without `at` or `party`. "
            "Use `fit` for the U-shaped and vertical splits."
        )
    if not model.compiled:
        raise ValueError("Call `compile(optimizer=...)` on the model before `fit_pipelined`.")
    if model.micro_batches > 1 or type(model).fit_step is not ExtGradModel.fit_step:
        raise ValueError(
            "`fit_pipelined` takes its own steps, so it cannot use `micro_batches` or the model's "
            "`fit_step`. Use `fit`."
        )
    most = remotes[0]._link.client.open_limit()
    if not isinstance(depth, int) or not 1 <= depth <= most:
        raise ValueError(
            f"`depth` must be a whole number from 1 to the server's Limits.open_steps ({most}), "
            f"got {depth!r}."
        )
    return remotes[0]
