"""The jobs that `test_sharded.py` runs under `ModelParallel`, and on one device."""

import gc
import multiprocessing
import pickle
import signal
import socket
import sys
from pathlib import Path

import keras
import numpy as np
from keras import distribution, layers, ops

import keras_extgrad as kx
from tests.backend.test_distribute import hooked, squared_error, tally
from tests.oracles import mlp, normal, state_of
from tests.support import BACKEND

X, Y, WEIGHTS = normal(16, 3), normal(16, 2, seed=1), 1 + normal(16, seed=2) ** 2

# The shapes of the shards of a gradient, as a hook of `small` has seen them.
SEEN = []

LAYOUTS = {
    ".*d1/kernel": (None, "model"),
    ".*d1/bias": ("model",),
    ".*d2/kernel": ("model", None),
}


def sharding(**axes):
    mesh = distribution.DeviceMesh(tuple(axes.values()), list(axes), distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts.update(LAYOUTS)
    return distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)


def batches(*arrays):
    """This process's rows of two batches."""
    active = distribution.distribution()
    count, own = (active.num_data_shards, active.data_shard_id) if active else (1, 0)
    for rows in np.split(np.arange(len(arrays[0])), [8]):
        share = np.array_split(rows, count)[own]
        yield keras.tree.map_structure(lambda array, share=share: array[share], arrays)


def fit(model, *arrays):
    return model.fit(batches(*arrays), shuffle=False, verbose=0).history


class Magnitude(keras.metrics.Sum):
    """Unlike a mean, it shows if a batch is counted once in each process."""

    def update_state(self, y, output, sample_weight=None):
        super().update_state(ops.abs(output))


def in_parts():
    """Hooks with state and logs, micro-batches, a recomputed stage, a penalty, and `evaluate`."""
    first = layers.Dense(4, "tanh", kernel_regularizer="l2", name="d1")
    block = keras.Sequential([first, layers.Dropout(0.25, seed=1)], name="block")
    stage = kx.Stage(block, recompute=True, name="stage")
    stack = [keras.Input((3,)), stage, layers.Dense(4, "tanh", name="d2"), layers.Dense(2)]
    hooks = tally(), kx.Scale(0.5, at="d2"), kx.Clip(value=0.02, at="d2"), kx.Monitor(at="d1")
    net, metrics = keras.Sequential(stack, name="net"), [Magnitude(name="magnitude")]
    model = hooked(*hooks, net=net, optimizer="adam", metrics=metrics, micro_batches=2)
    logs = fit(model, X, Y, WEIGHTS)
    tested = model.evaluate(batches(X, Y), verbose=0, return_dict=True)
    return model, logs | {f"val_{key}": value for key, value in tested.items()}


def relative(y, output):
    return ops.sum((y - output) ** 2) / ops.sum(1 + output**2)


def small():
    """The core of `in_parts`, with a loss that relates rows."""
    options = {"optimizer": keras.optimizers.SGD(0.1, momentum=0.9), "micro_batches": 2}
    note = kx.Lambda(lambda grad, ctx: SEEN.append(local_shape(grad)), at="d1")
    model = hooked(tally(), note, metrics=[Magnitude(name="magnitude")], loss=relative, **options)
    logs = fit(model, X[:9], Y[:9])  # Half of the processes get no row of the second batch.
    return model, logs | {"tested": model.evaluate(batches(X[:9], Y[:9]), verbose=0)}


class ByHand(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        grads = self.record(x, y).backward()
        self.apply_gradients(grads)
        return {"loss": grads.loss}


def by_hand():
    """A step of one's own, with a combiner, a host function, and a norm over the whole batch."""
    trunk = mlp(4, 4)
    heads = [layers.Dense(2, name=name)(trunk.outputs[0]) for name in "ab"]
    supply = kx.Supply(lambda a, ctx: 0.01 * (a - a.mean(0)), at="d2", mode="add", host=True)
    hooks = [supply, kx.Clip(norm=0.05, at="d1"), kx.PCGrad(seed=0)]
    model = ByHand(keras.Model(trunk.inputs[0], heads), hooks=hooks)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), ["mse", "mse"])
    return model, {"loss": fit(model, X, (Y, -Y))["loss"]}


def private():
    model = hooked(kx.DPSGD(0.5, 0.0, name="dp"), optimizer=keras.optimizers.SGD(0.1, momentum=0.9))
    return model, fit(model, X, Y)


class Bounded(kx.GradientHook):
    def on_example_norms(self, norms, ctx):
        return ops.minimum(1.0, 0.5 / norms)


def by_example():
    model = hooked(Bounded(), optimizer=keras.optimizers.SGD(0.1, momentum=0.9))
    return model, fit(model, X, Y)


def from_outside():
    """A module with an optimizer of its own, a supplied gradient, and loss scaling."""
    import torch

    module = torch.nn.Linear(2, 2)
    top = kx.TorchModule(module, torch.optim.SGD(module.parameters(), 0.1))
    net = keras.Sequential([keras.Input((3,)), mlp(4, 2), top])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, momentum=0.9), 8.0)
    model = hooked(kx.Supply(squared_error, per_example=True), net=net, optimizer=optimizer)
    return model, fit(model, X, Y)


def attached():
    """A hook with state, in stock `fit`."""
    model = mlp(4, 2)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    hook = tally()
    with kx.attach(model, hook):
        logs = fit(model, X, Y)
    return model, logs | {"total": hook.total.numpy()}


SQUARE = {"batch": 2, "model": 2}

# For each way to run: the number of processes, the mesh, and the jobs. PyTorch takes long to plan
# each new operation on a mesh with two axes, so most of its jobs have one.
RUNS = {
    "jax": {
        "one process": (1, SQUARE, [by_hand, private]),
        "two processes": (2, SQUARE, [in_parts, by_hand]),
    },
    "torch": {
        "both axes": (4, SQUARE, [small]),
        "one axis": (2, {"model": 2}, [in_parts, by_hand, by_example, from_outside, attached]),
    },
}.get(BACKEND, {})


def local_shape(tensor):
    """The shape of what one device holds."""
    if BACKEND == "jax":
        return tensor.addressable_shards[0].data.shape
    return tuple(getattr(tensor, "to_local", lambda: tensor)().shape)


def run(job, seed=0):
    keras.utils.set_random_seed(seed)
    model, logs = job()
    variables = *model.weights, *model.optimizer.variables
    shapes = [local_shape(v.value) for v in variables if "d1" in v.path and "kernel" in v.path]
    return {"state": state_of(model), "logs": logs, "shapes": shapes}


def refusal(model, x, y):
    """What this process is told, and whether the weights have stayed as they were."""
    before = model.get_weights()
    try:
        model.train_on_batch(x, y)
    except ValueError as error:
        return str(error), all(map(np.array_equal, before, model.get_weights()))
    return "", False


def refusals(rank):
    import torch

    from keras_extgrad import split
    from tests.split.halves import serve

    x, y = X[:4], Y[:4]
    divide = kx.Supply(lambda a, ctx: a / ctx.y, at="d2")
    with serve(torch.nn.Linear(2, 2), loss=torch.nn.MSELoss()) as server:
        return {
            "not finite": refusal(hooked(divide), x, y * rank),
            "noise of its own": refusal(hooked(kx.DPSGD()), x, y),
            "one client": refusal(hooked(split.Remote(server.address)), x, y),
            "same sizes": refusal(hooked(), x, y[:, : 1 + rank]),
        }


def dropped(rank):
    """The unsharded weights after a step with a dropout that draws from PyTorch's generator."""
    keras.utils.set_random_seed(rank)
    stack = [layers.Dropout(0.5), layers.Dense(2)]
    model = hooked(net=keras.Sequential([keras.Input((3,)), *stack]))
    model.train_on_batch(X, Y)
    return model.get_weights()


def connect(folder, count, rank, address):
    if BACKEND == "torch":
        import torch

        store = f"file://{folder}/store{count}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=count)
        return
    import jax

    jax.config.update("jax_num_cpu_devices", 4 // count)
    if count > 1:
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, count, rank, **options)


def work(folder, name, rank, address):
    signal.alarm(600)  # A process that has lost another would wait for it for ever.
    count, axes, jobs = RUNS[name]
    connect(folder, count, rank, address)
    with sharding(**axes).scope():
        # On PyTorch, the processes start from different weights.
        results = {job.__name__: run(job, rank * (BACKEND == "torch")) for job in jobs}
    if name == "one axis":
        with sharding(model=2).scope():
            results["refusals"] = refusals(rank)
        with sharding(batch=1, model=2).scope():
            results["dropped"] = dropped(rank)
            results["refusals"]["same rows"] = refusal(hooked(), X[: 2 + rank], Y[: 2 + rank])
    (folder / f"{name} {rank}").write_bytes(pickle.dumps(results | {"seen": SEEN}))
    if BACKEND == "jax" and count > 1:
        import jax

        jax.distributed.shutdown()  # It waits for the other process.


def main(folder):
    """Forks the processes, which so share the time that the imports take."""
    if BACKEND == "torch":
        run(in_parts)  # A first step imports much. JAX, once it has run one, cannot be forked.
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    fork = multiprocessing.get_context("fork").Process
    processes = [
        fork(target=work, args=(folder, name, rank, address))
        for name, (count, _, _) in RUNS.items()
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
