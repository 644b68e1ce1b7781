"""Each way to balance losses, on two tasks whose losses differ a hundredfold.

Two MNIST digits are laid over each other, one shifted up and left and the other down and right.
One head reads each. The second head's cross-entropy has a loss weight of 100. The 4,000 training
digits make 12,000 pairs, and the 1,000 test digits 3,000. All methods have their default settings,
and take 8 epochs of Adam on batches of 128.
"""

import statistics

import keras
import numpy as np
from keras import layers

import keras_extgrad as kx
from benchmarks import harness
from benchmarks.models import LOSS
from benchmarks.synthetic_accuracy import digits

METHODS = {
    "Plain sum": list,
    **{hook.__name__: hook for hook in (kx.PCGrad, kx.UPGrad, kx.MGDA, kx.CAGrad, kx.GradNorm)},
}


def overlaid(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    random = np.random.default_rng(0)
    a, b = (random.permutation(np.tile(np.arange(len(x)), 3)) for _ in range(2))
    images = x.reshape(-1, 28, 28)
    first, second = (np.pad(images[i], [(0, 0), p, p]) for i, p in ((a, (0, 8)), (b, (8, 0))))
    return np.maximum(first, second).reshape(len(a), -1), [y[a], y[b]]


def accuracies(hooks: object, scale: float, seed: int, train: tuple, test: tuple) -> list[float]:
    keras.utils.set_random_seed(seed)
    inputs = keras.Input((36 * 36,))
    shared = layers.Dense(64, "relu")(layers.Dense(128, "relu")(inputs))
    model = kx.ExtGradModel(inputs, [layers.Dense(10)(shared) for _ in range(2)], hooks=hooks)
    model.compile("adam", [LOSS, LOSS], loss_weights=[1.0, scale])
    model.fit(*train, batch_size=128, epochs=8, verbose=0)
    pairs = zip(model.predict(test[0], batch_size=1000, verbose=0), test[1], strict=True)
    found = [100 * float(np.mean(logits.argmax(1) == y)) for logits, y in pairs]
    return [*found, statistics.mean(found)]


def main() -> None:
    data = [overlaid(*part) for part in digits(validation=False)]

    def row(name: str, method: str, scale: float) -> list[str]:
        runs = [accuracies(METHODS[method](), scale, seed, *data) for seed in range(3)]
        columns = zip(*runs, strict=True)
        return [name, *(f"{statistics.mean(c):.1f} ± {statistics.stdev(c):.1f}" for c in columns)]

    cases = [
        *((name, name, 100.0) for name in METHODS),
        ("Plain sum, equal scales", "Plain sum", 1.0),
    ]
    columns = "Method", "Small loss, %", "Large loss, %", "Mean, %"
    harness.print_table(columns, (row(*case) for case in cases))


if __name__ == "__main__":
    main()
