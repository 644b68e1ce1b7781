"""Notices a synthesizer that does not keep up with its model."""

import dataclasses
import warnings
from typing import Any

import keras

from keras_extgrad.values.structure import present

# A rule of thumb: in the benchmark's networks, every site stays above it where training goes well.
_LEAST_COSINE = 0.2

# Before these steps a synthesizer has hardly started. After them, the gradient may be mostly noise.
_FIRST_STEP, _LAST_STEP = 200, 2000


@dataclasses.dataclass
class Cosines:
    """Their sum at each site over the steps so far, which may span several calls of `fit`."""

    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    steps: int = 0
    has_warned: bool = False


class WarnIfUnaligned(keras.callbacks.Callback):
    """Warns once if, early in training, a site's predictions stay unlike its gradient."""

    def __init__(self, hook: Any, cosines: Cosines) -> None:
        super().__init__()
        self._hook, self._cosines = hook, cosines

    def on_train_begin(self, logs: Any = None) -> None:
        self._last_step = int(self._hook.optimizer.iterations.numpy())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        hook, cosines = self._hook, self._cosines
        if cosines.has_warned or self._last_step >= _LAST_STEP or hook.spec is None:
            return
        now = int(hook.optimizer.iterations.numpy())
        steps, self._last_step = now - self._last_step, now
        for site in hook.spec.sites:
            key = f"{site}/cosine" if len(hook.spec.sites) > 1 else "cosine"
            if (cosine := logs.get(f"{hook.name}/{key}")) is not None:
                cosines.sums[site] = cosines.sums.get(site, 0) + steps * cosine
        cosines.steps += steps
        if cosines.steps < _FIRST_STEP or not cosines.sums:
            return
        site = min(cosines.sums, key=cosines.sums.__getitem__)
        if (mean := cosines.sums[site] / cosines.steps) < _LEAST_COSINE:
            cosines.has_warned = True
            warnings.warn(
                f"The predictions of hook '{hook.name}' at '{site}' hardly point the way of the "
                f"gradient that arrives: their mean cosine over {cosines.steps} steps is "
                f"{mean:.2f}, and it should be above {_LEAST_COSINE}. {_remedies(hook, site)}",
                stacklevel=2,
            )


def _remedies(hook: Any, site: str) -> str:
    assert hook.spec is not None
    found = [
        "Most often the model changes faster than its synthesizers can follow: divide the model's "
        "learning rate by ten, and train for longer."
    ]
    if not hook.conditional:
        found.append("If there are labels, `conditional=True` helps too.")
    has_positions = any(len(leaf.shape) > 2 for leaf in present(hook.spec.sites[site]))
    if has_positions and hook.synthesizer is None and not hook.flatten:
        found.append("If a `Flatten` comes after the site, pass `flatten=True`.")
    return " ".join(found)
