"""The jobs that `test_torch.py` runs in each of two processes, and in one on all the rows."""

import datetime
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import torch
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad import split
from tests.backend.test_distribute import hooked, squared_error, tally
from tests.core.test_whole_batch import Penalty, over_unpadded
from tests.oracles import mlp, normal, state_of
from tests.per_example.test_factors import Bounded
from tests.split.halves import serve
from tests.workers import Rows, in_private

X, Y, WEIGHTS = normal(12, 3), normal(12, 2, seed=1), 1 + normal(12, seed=2) ** 2

# The rows of two global batches, for each process. The shares are uneven.
SHARES = {0: [[0, 1, 2, 3], [7]], 1: [[4, 5, 6], [8, 9, 10, 11]]}
SHARES[None] = [a + b for a, b in zip(*SHARES.values(), strict=True)]


def fit(model, rank, *arrays, **options):
    rows = torch.utils.data.TensorDataset(*map(torch.tensor, arrays))
    data = torch.utils.data.DataLoader(rows, batch_sampler=SHARES[rank])
    history = model.fit(data, epochs=2, shuffle=False, verbose=0, validation_data=data, **options)
    return state_of(model), history.history


def regularized(rank):
    """Penalties, sample weights, hook state and logs, and what takes all rows to compute."""
    first = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1", name="d1")
    net = keras.Sequential([keras.Input((3,)), first, layers.Dense(2)])
    hooks = tally(), Rows(name="rows"), kx.DirectFeedback(at="d1")
    return fit(hooked(*hooks, net=net, optimizer="adam", metrics=["mae"]), rank, X, Y, WEIGHTS)


def in_parts(rank):
    """Masks, a recomputed stage, micro-batches, and a loss that is a sum."""
    stack = [layers.Embedding(4, 2, mask_zero=True), layers.Dense(4, "tanh", name="d1")]
    block = kx.Stage(keras.Sequential(stack), recompute=True)
    tokens = keras.Input((3,), dtype="int32")
    hidden = block(tokens)
    heads = [layers.Dense(1, name=name)(hidden) for name in "ab"]
    losses = ["mse", keras.losses.MeanSquaredError(reduction="sum")]
    model = hooked(tally(), net=keras.Model(tokens, heads), loss=losses, micro_batches=2)
    ids = np.abs(X * 2).astype("int32") % 4
    batches = [(ids[rows], (X[rows, :, None],) * 2) for rows in SHARES[rank]]
    history = model.fit((batch for batch in batches), shuffle=False, verbose=0).history
    return state_of(model), history


def related(rank):
    """Losses and hooks that need the rows of all processes, also in micro-batches."""

    def make(*hooks, **options):
        tokens = keras.Input((3,), dtype="int32")
        hidden = layers.Embedding(4, 2, mask_zero=True, name="shared")(tokens)
        hidden = Penalty(lambda h: ops.sum(h**2))(hidden)
        net = keras.Model(tokens, [layers.Dense(1, "sigmoid", name=name)(hidden) for name in "ab"])
        return hooked(*hooks, net=net, loss=[over_unpadded, "mse"], **options)

    ids, states, logs = np.abs(X * 2).astype("int32") % 4, [], {}
    batches = [(ids[rows], (1 + X[rows, :, None],) * 2) for rows in SHARES[rank]]
    supply = kx.Supply(lambda outputs, ctx: [o - ops.mean(o) for o in outputs], mode="add")
    inner = kx.PCGrad(at="shared", name="pcgrad"), kx.Clip(0.1, at="shared")
    for place, model in enumerate([make(*inner), make(supply, micro_batches=2)]):
        history = model.fit((batch for batch in batches), shuffle=False, verbose=0).history
        states, logs = (
            states + state_of(model),
            logs | {f"{place}{k}": v for k, v in history.items()},
        )
    return states, logs


def from_outside(rank):
    """A host function, a module with an optimizer of its own, and loss scaling."""
    module = torch.nn.Linear(4, 2)
    top = kx.TorchModule(module, torch.optim.SGD(module.parameters(), 0.1))
    net = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh", name="d1"), top])
    supply = kx.Supply(squared_error, host=True, per_example=True)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 8.0)
    return fit(hooked(supply, tally(), net=net, optimizer=optimizer), rank, X, Y)


class ByHand(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        run = self.record(x, y)
        self.apply_gradients(run.backward(2 * (run.output - y) / run.batch_size))
        return self.compute_metrics(x, y, run.output)


def by_hand(rank):
    """A step of one's own, with a synthesizer. Outside it, the first process works alone."""
    hook = kx.SyntheticGradient(mix=0.5, at="d1", name="dni")
    model = ByHand(mlp(4, 2, seed=rank or 0), hooks=hook)
    model.compile("sgd", "mse")
    state, history = fit(model, rank, X, Y)
    if not rank:
        model.gradients(X, Y)
    return state, {key: history[key] for key in ("loss", "val_loss")}


class Batches(keras.utils.PyDataset):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def __len__(self):
        return len(X) // self.size

    def __getitem__(self, index):
        return np.split(X, len(self))[index], np.split(Y, len(self))[index]


def dealt_out(rank):
    """`keras.distribution`, which gives every other batch to each process."""
    distribution = None if rank is None else keras.distribution.DataParallel()
    keras.distribution.set_distribution(distribution)
    model = hooked(tally(), kx.Monitor(at="d1"), net=mlp(4, 2, seed=rank or 0))
    history = model.fit(Batches(6 if rank is None else 3), shuffle=False, verbose=0).history
    keras.distribution.set_distribution(None)
    return state_of(model), {key: v for key, v in history.items() if "net" not in key}


def by_example(rank):
    first = layers.Dense(4, "tanh", kernel_regularizer="l2")
    net = keras.Sequential([keras.Input((3,)), first, layers.Dense(2)])
    return fit(hooked(Bounded(name="bounded"), net=net), rank, X, Y, WEIGHTS)


def private_dealt_out(rank):
    """`keras.distribution` gives each process only every other batch of a dataset."""
    keras.distribution.set_distribution(None if rank is None else keras.distribution.DataParallel())
    found = in_private(None, seed=rank or 0)
    keras.distribution.set_distribution(None)
    return found


JOBS = {
    job.__name__: job
    for job in (
        regularized,
        in_parts,
        related,
        from_outside,
        by_hand,
        dealt_out,
        by_example,
        private_dealt_out,
    )
}


class Listing(kx.ExtGradModel):
    def fit_step(self, x, y, sample_weight):
        self.apply_gradients(self.gradients(x, y).weights)


def gathering(y, output):
    torch.distributed.all_reduce(torch.ones(1))
    return ops.mean(output**2)


def refusals(rank, address):
    """What each process is told, and whether its weights have stayed as they were."""
    models = {
        "not finite": hooked(kx.Supply(lambda a, ctx: a * (np.nan if rank else 1))),
        "different paths": hooked(kx.Lambda(lambda g, ctx: ctx.log(f"{rank}", ops.sum(g)))),
        "plain list": Listing(mlp(4, 2)),
        "noise of its own": hooked(kx.DPSGD()),
        "one client": hooked(split.Remote(address)),
    }
    models["count them twice"], found = hooked(), {}
    for name, model in models.items():
        model.compile("sgd", gathering if name == "count them twice" else "mse")
        before = model.get_weights()
        try:
            model.train_on_batch(X, Y)
        except ValueError as error:
            found[name] = str(error), all(map(np.array_equal, before, model.get_weights()))
    model = hooked(dp := kx.DPSGD())
    try:
        model.fit(dp.batches(X + rank, Y, batch_size=4), verbose=0)
    except ValueError as error:
        found["different data"] = str(error), not model.optimizer.iterations.numpy()
    return found


def statistics(rank):
    norm = layers.BatchNormalization(momentum=0.0)
    model = hooked(net=keras.Sequential([keras.Input((3,)), norm, layers.Dense(2)]))
    model.train_on_batch(X[rank::2], Y[rank::2])
    return norm.moving_mean.numpy()


def run(rank):
    results = {}
    for name, job in JOBS.items():
        keras.utils.set_random_seed(rank or 0)  # The processes start from different weights.
        torch.manual_seed(rank or 0)
        results[name] = job(rank)
    return results


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    alone = None if rank else run(None)
    options = {"rank": rank, "world_size": 2, "timeout": datetime.timedelta(minutes=5)}
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", **options)
    with serve(torch.nn.Linear(2, 2), loss=torch.nn.MSELoss()) as server:
        refused = refusals(rank, server.address)
    results = {**run(rank), "alone": alone, "refusals": refused, "mean": statistics(rank)}
    results["secret"] = in_private(None, seed=None)
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    torch.distributed.destroy_process_group()
