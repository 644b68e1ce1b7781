"""The numerics alone, on hard float32 functions, with PyTorch's autograd as the right answer."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from keras_extgrad.check import diagnosis
from keras_extgrad.check.probe import Point
from keras_extgrad.check.verdict import judge

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class Function:
    """`spoil` changes the gradient of the first value."""

    eps = float(np.finfo("float32").eps)

    def __init__(self, function, values, spoil=lambda gradient: gradient):
        self.function, self.spoil, self.calls = function, spoil, 0
        self.values = [np.asarray(value, "float32") for value in values]

    def tensors(self, changes):
        return [torch.tensor(changes.get(i, value)) for i, value in enumerate(self.values)]

    def forward(self, changes):
        self.calls += 1
        return [self.function(*self.tensors(changes)).numpy()]

    def backward(self, seeds, changes):
        sources = [tensor.requires_grad_() for tensor in self.tensors(changes)]
        seed = torch.tensor(seeds[0], dtype=torch.float32)
        first, *rest = torch.autograd.grad(self.function(*sources), sources, seed)
        return [np.asarray(self.spoil(first.numpy())), *(gradient.numpy() for gradient in rest)]

    def verdict(self, seed=0):
        return judge(Point(self, np.random.default_rng(seed)), 0, rtol=0.02)


def deep(w, x):
    for _ in range(4):
        x = torch.relu(x @ w)
    return x


HARD = {
    "on a kink": lambda n: (torch.relu, [[-1, 0, 0, 2]]),
    "all on kinks": lambda n: (lambda x: torch.relu(x).sum(), [np.zeros(6)]),
    "ties": lambda n: (lambda x: functional.max_pool1d(x, 3), [np.maximum(n((4, 12)), 0)]),
    "many kinks": lambda n: (deep, [n((100, 100)) / 7, n((8, 100))]),
    "one number": lambda n: (torch.sin, [n(())]),
    "inflection": lambda n: (torch.tanh, [0.0]),
    "steep": lambda n: (lambda x: torch.tanh(1e6 * x), [np.zeros(3)]),
    "fast": lambda n: (lambda x: torch.sin(3000 * x), [n(5)]),
    "far from zero": lambda n: (torch.sin, [1e4 + n(5)]),
    "near a pole": lambda n: (torch.tan, [[11.0, 1.0]]),
    "twelve decades": lambda n: (torch.log, [np.logspace(-8, 4, 20)]),
    "edge of the domain": lambda n: (torch.sqrt, [np.logspace(-8, 4, 20)]),
    "saturated": lambda n: (torch.sigmoid, [15 * n(20)]),
    "tiny beside huge": lambda n: (torch.add, [np.zeros(4), 1e12 * n(4)]),
    "zero beside tiny": lambda n: (lambda b, x: torch.relu(x + b), [np.zeros(9), 1e-12 * n(9)]),
    "long mean": lambda n: (lambda x: x.square().mean(), [n(20000)]),
}


@pytest.mark.parametrize("name", HARD)
def test_right_code_passes_and_a_five_per_cent_error_does_not(name):
    for seed in range(3):
        case = HARD[name](np.random.default_rng(seed).standard_normal)
        assert Function(*case).verdict(seed).status == "ok"
        assert Function(*case, lambda g: 1.05 * g).verdict(seed).status == "wrong"
        assert Function(*case, lambda g: 0 * g).verdict(seed).status != "ok"


@pytest.mark.parametrize("seed", range(3))
def test_a_gradient_that_is_only_rounding_passes_but_an_invented_one_does_not(seed):
    case = lambda b, x: torch.softmax(x + b, -1), [0.3, np.arange(5) / 3]
    assert Function(*case).verdict(seed).status == "ok"
    assert Function(*case, lambda g: g + 0.01).verdict(seed).status == "wrong"


def test_a_special_case_at_the_point_itself_is_reported_but_not_called_wrong():
    masked = Function(lambda x: x * (x != 0), [[0.0, 1.0]]).verdict()
    assert masked.status == "inconclusive"
    assert "right next to them" in masked.note


def test_an_infinite_slope_is_inconclusive():
    assert Function(torch.sqrt, [[0.0, 1.0]]).verdict().status == "inconclusive"


def test_the_cost_does_not_grow_with_the_size():
    rng = np.random.default_rng(0)
    function = Function(torch.mm, [rng.standard_normal((1000, 1000)), rng.random((1000, 4))])
    assert function.verdict().status == "ok"
    assert function.calls < 24  # One to three step sizes, as the processor's rounding has it.


def test_one_wrong_entry_among_ten_thousand_is_found():
    def spoil(gradient):
        gradient[71, 13] *= -1
        return gradient

    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((100, 100)), rng.standard_normal((100, 4))
    verdict = Function(torch.mm, [w, x], spoil).verdict()
    worst = diagnosis.worst_entry(verdict.probe, verdict.trial)
    slope = x[13, worst.output_index[1]]
    assert (verdict.status, worst.index, worst.output_index[0]) == ("wrong", (71, 13), 71)
    assert_allclose([worst.claimed, worst.measured], [-slope, slope], rtol=1e-2)


W = np.random.default_rng(0).standard_normal((4, 4), "float32")


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda g: 3 * g, "3 times the true gradient: a sum over 3 entries where a mean belongs?"),
        (lambda g: g.T.reshape(3, 4), "transposed, then reshaped to fit"),
        (lambda g: g @ np.linalg.inv(W.T) @ W, "a transpose is missing"),
        (np.ones_like, "ignores the gradient that it is given"),
    ],
)
def test_a_usual_slip_is_named(spoil, expected):
    verdict = Function(lambda x: x @ torch.tensor(W), [W[:3]], spoil).verdict()
    assert expected in diagnosis.slip(verdict.probe, verdict.trial)


def test_an_unusual_mistake_is_given_no_name():
    verdict = Function(torch.sin, [W], lambda g: g * W).verdict()
    assert (verdict.status, diagnosis.slip(verdict.probe, verdict.trial)) == ("wrong", "")
