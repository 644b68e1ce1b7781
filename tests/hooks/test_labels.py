import keras
import numpy as np
import pytest
from keras import ops

from keras_extgrad.hooks.synthetic import labels
from tests.oracles import assert_close

INDEX, EYE = np.int32([2, 0]), np.eye(3, dtype="float32")
STEPS = np.int32([[2, 0, 1, 1], [0, 0, 1, 2]])


def spec(array):
    return keras.KerasTensor((None, *array.shape[1:]), str(array.dtype))


@pytest.mark.parametrize(
    ("y", "output", "positions", "expected"),
    [
        (INDEX, (3,), (), EYE[INDEX]),
        (INDEX[:, None], (3,), (), EYE[INDEX]),
        (INDEX.astype("float32"), (3,), (), EYE[INDEX]),
        (np.int32([-1, 255]), (3,), (), np.zeros((2, 3))),
        (EYE[INDEX].astype("int32"), (3,), (), EYE[INDEX]),
        (INDEX, (1,), (), INDEX[:, None]),
        (INDEX, (3,), (4,), np.repeat(EYE[INDEX][:, None], 4, axis=1)),
        (STEPS, (4, 3), (4,), EYE[STEPS]),
        (STEPS, (4, 3), (), EYE[STEPS].mean(axis=1)),
        (STEPS.astype("float32"), (4, 1), (4,), STEPS[..., None]),
        (np.int32([1, 33]), None, (), np.eye(128)[[[1, 32, 64, 96], [1, 33, 64, 96]]].sum(axis=1)),
    ],
)
def test_labels_become_features_at_the_positions_of_the_activation(y, output, positions, expected):
    outputs = output and keras.KerasTensor((None, *output))
    counts, activation = labels.class_counts(spec(y), outputs, None), ops.ones((2, *positions, 5))
    assert_close(labels.features(ops.convert_to_tensor(y), counts, activation), expected)
    assert labels.width(spec(y), counts, (None, *positions, 5)) == expected.shape[-1]


def test_num_classes_stands_in_for_an_unknown_output_and_leaves_one_hot_labels_alone():
    assert labels.class_counts([spec(INDEX), spec(EYE)], None, 3) == [3, None]
