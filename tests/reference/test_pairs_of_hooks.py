"""Random pairs of hooks, kinds of loss and ways to drive a step, against a plain reference.

`make test-fuzz` runs the long form. `FUZZ_SEEDS=100:200` picks its seeds.
"""

import os

import numpy as np
import pytest

from tests.oracles import array
from tests.reference.cases import RECORDING, Case
from tests.reference.drivers import train
from tests.reference.hooks import draws_of, make_hook, state_of
from tests.reference.network import make_network, variables_of
from tests.reference.plain.training import Training
from tests.reference.refusals import expected_refusals
from tests.support import BACKEND

# Where each case has to be compiled, there is time for only a few, chosen for their variety.
QUICK = [*range(110), 209, 227] if BACKEND == "torch" else [11, 18, 20, 22, 27, 34, 35]
LONG = os.environ.get("FUZZ_SEEDS", "0:600" if BACKEND == "torch" else "0:100")
LONG = [seed for seed in range(*map(int, LONG.split(":"))) if seed not in QUICK]


def values_of(net, hooks):
    return {name: array(v) for name, v in (variables_of(net) | state_of(hooks)).items()}


@pytest.mark.parametrize(
    "seed",
    [*QUICK, *(pytest.param(seed, marks=pytest.mark.fuzz) for seed in LONG)],
)
def test_hooks_train_as_in_the_reference_or_are_refused(seed):
    case = Case(seed)
    print(case)
    start, net = case.initial_weights(), make_network(case)
    hooks = [make_hook(case, index, net) for index in range(len(case.hooks))]

    if refusals := expected_refusals(case):
        with pytest.raises(ValueError, match="|".join(refusals)):
            train(case, net, hooks)
        changed = [k for k, v in values_of(net, hooks).items() if (v != start[k]).any()]
        # `record` and a step of the user's move the statistics at once, in their forward pass.
        if case.driver in RECORDING or case.driver.startswith("attached"):
            changed = [name for name in changed if "moving" not in name]
        assert changed == []
        return

    train(case, net, hooks)
    found, expected = values_of(net, hooks), Training(case, draws_of(case, hooks)).run()
    wrong = []
    for name, value in expected.items():
        error, change = (np.linalg.norm(other - value) for other in (found[name], start[name]))
        if not error <= 5e-4 * change + 2e-6:
            wrong.append(f"{name} is {error:.2g} off, and should have moved by {change:.2g}")
    assert not wrong, "\n".join(wrong)
