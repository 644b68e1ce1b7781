"""Makes an attention layer form its probabilities when someone is at them.

By default it calls one fused operation, in which they never exist as a tensor.
"""

from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core import interception, survey


def _is_watched(layer: keras.Layer) -> bool:
    key = "output", id(private.softmax_of(layer))
    if private.uses_flash(layer) or not any(o.wants(key) for o in interception.observers()):
        return False
    if (surveyor := survey.current()) is not None and not layer.dropout:
        surveyor.outline.fused.add(key)
    return True


@patches.wrapper_for("attention")
def _unfused(compute: Callable[..., Any]) -> Callable[..., Any]:
    return private.with_attention_scores(compute, _is_watched)
