"""Three things that hooks do for a network, on scikit-learn's handwritten digits."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_extgrad as kx

PICTURE = "gradient_flow.png"
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, train_size=1280, random_state=0)


def show(title: str, logits: np.ndarray) -> None:
    print(f"  {title:<46}{np.mean(logits.argmax(axis=1) == y_test):6.1%}", flush=True)


def network(depth: int, activation: str, initializer: str = "glorot_uniform") -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [
        layers.Dense(64, activation, kernel_initializer=initializer, name=f"hidden{n + 1}")
        for n in range(depth)
    ]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, name="logits")])


def train(title: str, model: keras.Model, loss: keras.Loss | None, epochs: int = 10) -> None:
    model.compile(keras.optimizers.SGD(0.02, momentum=0.9), loss)
    model.fit(x, y, epochs=epochs, verbose=0)
    show(title, model.predict_on_batch(x_test))


def find_a_fault() -> None:
    print("\n1. A network does not learn, and a Monitor says why")
    monitor = kx.Monitor(every=1)
    model = kx.ExtGradModel(network(7, "sigmoid"), hooks=monitor)
    train("seven sigmoid layers", model, CROSS_ENTROPY)
    print(*(f"    {line}" for line in str(monitor.report()).splitlines()), sep="\n")
    monitor.plot().savefig(PICTURE, dpi=110)
    print(f"    The gradient flow is drawn in {PICTURE}.")
    train("after taking that advice", network(7, "relu", "he_normal"), CROSS_ENTROPY)


def side_lit(digits: np.ndarray) -> np.ndarray:
    """Fades each image, and adds a light that grows from left to right."""
    return 0.6 * digits + np.tile(np.linspace(0, 0.8, 8), 8)


def adapt_to_a_domain() -> None:
    print("\n2. Digits that are lit from one side, for which there are no labels")
    is_lit = np.arange(len(x)) >= len(x) // 2
    both = np.where(is_lit[:, None], side_lit(x), x)
    targets = {"digit": np.where(is_lit, 0, y), "domain": is_lit}
    weights = {"digit": 2.0 * ~is_lit, "domain": np.ones(len(x))}
    epochs, steps = 100, 100 * len(x) // 128

    cases = {"trained on clean digits": 0.0, "with a critic behind Reverse": kx.DANNSchedule(steps)}
    for title, factor in cases.items():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((64,))
        features = layers.Dense(32, "tanh")(layers.Dense(64, "relu")(inputs))
        critic = layers.Dense(64, "relu", name="critic")(features)
        heads = {"digit": layers.Dense(10)(features), "domain": layers.Dense(1, "sigmoid")(critic)}
        # The critic learns to tell the domains apart, and the features learn to stop it.
        model = kx.ExtGradModel(inputs, heads, hooks=kx.Reverse(factor, at=kx.input_of("critic")))
        rate = keras.optimizers.schedules.CosineDecay(3e-3, steps)
        losses = {"digit": CROSS_ENTROPY, "domain": "binary_crossentropy"}
        model.compile(keras.optimizers.Adam(rate, beta_1=0.5), losses, steps_per_execution=10)
        model.fit(both, targets, sample_weight=weights, batch_size=128, epochs=epochs, verbose=0)
        show(title, model.predict_on_batch(side_lit(x_test))["digit"])


def mistakes(logits: np.ndarray, ctx: kx.Context) -> np.ndarray:
    return logits.argmax(axis=1) != ctx.y


def error_rate(digits: object, logits: object) -> object:
    wrong = keras.ops.not_equal(keras.ops.argmax(logits, axis=1), keras.ops.cast(digits, "int32"))
    return keras.ops.cast(wrong, "float32") + 0 * logits[:, 0]  # Keras insists on a gradient.


def train_from_outside() -> None:
    print("\n3. The goal is the count of mistakes, whose gradient is zero")
    train("stock Keras, with that count as its loss", network(1, "relu"), error_rate)
    model = kx.ExtGradModel(network(1, "relu"), hooks=kx.BlackBox(mistakes, step=0.5))
    train("a BlackBox that counts them in NumPy", model, None)


print(f"Accuracy on {len(y_test)} test digits, after training on {len(y)}")
find_a_fault()
adapt_to_a_domain()
train_from_outside()
