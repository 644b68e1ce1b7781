"""Steps that train several models."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import ScaleGradient, assert_close, mlp, normal, seeded

X, Y = normal(8, 3), normal(8, 2, seed=1)


def fit(model, **options):
    return model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0, **options).history


class Chain(kx.ExtGradModel):
    """Has no `call`."""

    def __init__(self, bottom, top):
        super().__init__()
        self.bottom, self.top = bottom, top
        bottom.compile(keras.optimizers.SGD(0.1))
        top.compile(keras.optimizers.SGD(0.1), "mse")

    def fit_step(self, x, y, sample_weight):
        run = self.bottom.record(x)
        grads = self.top.gradients(run.output, y)
        self.bottom.apply_gradients(run.backward(grads.inputs))
        self.top.apply_gradients(grads)
        return {"mine": grads.loss}


def halves():
    return [keras.Sequential([layers.Dense(n, "tanh", name="d")]) for n in (4, 2)]


@pytest.mark.parametrize(
    ("names", "keys"),
    [("ab", ["a/d/norm", "b/d/norm"]), ("mm", ["bottom/m/d/norm", "top/m/d/norm"])],
)
def test_a_container_trains_its_submodels_and_reports_their_hooks(mode, names, keys):
    monitors = [kx.Monitor(name=name) for name in names]
    nets = seeded(halves)
    bottom = kx.ExtGradModel(nets[0], hooks=[kx.Scale(0.25), monitors[0]], name="bottom")
    model = Chain(bottom, kx.ExtGradModel(nets[1], hooks=monitors[1], name="top"))
    model.compile(**mode)
    history = fit(model)

    first, last = seeded(halves)
    twin = keras.Sequential([keras.Input((3,)), first, ScaleGradient(0.25), last])
    twin = kx.ExtGradModel(twin, hooks=kx.Monitor(at=last.layers[0]))
    twin.compile(keras.optimizers.SGD(0.1), "mse")
    expected = fit(twin)
    assert_close(nets[0].get_weights() + nets[1].get_weights(), twin.get_weights())
    assert_close(history[keys[1]], expected[f"monitor/{last.name}/d/norm"])
    assert [monitor.history["d/norm"] for monitor in monitors] == [history[key] for key in keys]
    assert len(history["mine"]) == 2


def test_hook_logs_reach_history_whatever_the_step_returns(mode):
    class Terse(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            self.apply_gradients(self.gradients(x, y))
            return {"rows": ops.ones(())}

    found = []
    for kind in (kx.ExtGradModel, Terse):
        model = kind(mlp(4, 2), hooks=(monitor := kx.Monitor()))
        model.compile("sgd", "mse", **mode)
        found.append([fit(model, validation_data=(X, Y))["monitor/d1/norm"], monitor.history])
    assert_close(*found)


def test_a_monitor_stops_a_step_that_leaves_its_keys_out(mode, recwarn):
    class Terse(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            self.apply_gradients(self.gradients(x * np.nan, y))
            return {"rows": ops.ones(())}

    model = Terse(mlp(4, 2), hooks=kx.Monitor(stop_on_nonfinite=True))
    model.compile("sgd", "mse", **mode)
    with pytest.raises(ValueError, match="non-finite gradient"):
        fit(model)
    causes = [str(warning.message) for warning in recwarn if "skipped" in str(warning.message)]
    assert len(causes) <= 1 and all("forward pass: 'd1'" in cause for cause in causes)
