"""Recognises models of other libraries, which look like those of Keras 3 and are not."""

from typing import Any

import keras

from keras_extgrad.compat import loaded


def refuse(value: Any, taker: str) -> None:
    """Raises if `value` is, or holds, a model, layer or symbolic tensor of such a library."""
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, keras.Layer):
            continue
        kind = type(item).__name__
        # Keras 2 has no one public base class for its layers and its symbolic tensors.
        if any(base.__module__.partition(".")[0] == "tf_keras" for base in type(item).__mro__):
            raise TypeError(
                f"`{taker}` needs Keras 3, but this {kind} is from `tf_keras` (Keras 2), which "
                "`tf.keras` also means under TF_USE_LEGACY_KERAS=1. Build the model with `import "
                "keras`, and copy its weights with `new.set_weights(old.get_weights())`."
            )
        if loaded.is_instance(item, "tensorflow", "Module"):
            raise TypeError(
                f"`{taker}` needs Keras layers, but this {kind} is a `tf.Module`, whose "
                "`tf.Variable`s Keras does not train. Make it a `keras.Model`: rename `__call__` "
                "to `call`, and make its variables with `self.add_weight`."
            )
        if loaded.is_instance(item, "torch.nn", "Module"):
            raise TypeError(
                f"`{taker}` needs Keras layers, but this {kind} is a `torch.nn.Module`. Make it a "
                "layer with `TorchModule(module, optimizer)`, and put that in a Keras model."
            )
