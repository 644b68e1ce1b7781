"""The processes of a `torch.distributed` group, as replicas.

They meet only in the steps of `fit` and `evaluate`. A call by hand elsewhere is one process's own
affair, so that the first process can look at a gradient while the others wait.

Under `ModelParallel` they are no replicas. Each tensor is then a `DTensor` with the shape of the
whole batch, or a plain tensor that Keras takes to be the same in all, and the step is one device's.
"""

import collections
import contextlib
import contextvars
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import torch
from torch import distributed
from torch.distributed.tensor import DTensor

from keras_extgrad import pytorch
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import torch as private_torch
from keras_extgrad.values import state, structure
from keras_extgrad.values.types import Native, Nested, Tensor, Tensors

from .. import interface

_Result = TypeVar("_Result")

_group = contextvars.ContextVar[Any]("group", default=None)


def is_sharded() -> bool:
    """Whether the processes hold one model between them, as under `ModelParallel`."""
    is_chosen = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
    return is_chosen and distributed.is_initialized()


def batch_group() -> Any:
    """The processes that get different rows, or `None` if no process group is open."""
    if not distributed.is_initialized():
        return None
    if (distribution := keras.distribution.distribution()) is None:
        return distributed.group.WORLD
    return distribution.device_mesh.backend_mesh.get_group(distribution.batch_dim_name)


@contextlib.contextmanager
def _among(group: Any) -> Iterator[None]:
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


@contextlib.contextmanager
def meeting() -> Iterator[None]:
    """A context in which the processes that stock `fit` would average over are replicas."""
    with _among(None if is_sharded() else batch_group()):
        yield


def in_step(function: Callable[[list[Nested]], Any]) -> Callable[[list[Nested]], Any]:
    """Makes all processes run one of Keras's functions, which takes a list of batches, as one."""

    def run(batches: list[Nested]) -> Any:
        if not is_sharded():
            with _among(batch_group()):
                return function(batches)
        with _among(distributed.group.WORLD):
            batches = list(map(_whole, batches))
            seed = Replicas()._from_each(int(torch.randint(2**62, ())))[0]
        # With a seed for each process, a dropout would set the copies of a tensor apart.
        with pytorch.seeded(seed, torch.empty(0, device=private.torch_device()).device):
            return function(batches)

    return run


def _whole(batch: Nested) -> Nested:
    """Keras makes each `DTensor` as if all processes had as many rows. If not, each gets all."""
    leaves: list[Native]
    replicas, group, (leaves, skeleton) = Replicas(), batch_group(), structure.flatten(batch)
    if replicas._are_alike([tuple(leaf.shape) for leaf in leaves]):
        return batch
    own = [leaf.to_local() for leaf in leaves]
    if replicas._are_alike([tuple(rows.shape[1:]) for rows in own]):
        with _among(group):
            joined = list(map(replicas.all_gather, own))
        if replicas._are_alike(list(map(len, joined))):
            mesh = leaves[0].device_mesh
            return structure.unflatten(skeleton, [DTensor.from_local(x, mesh) for x in joined])
    raise ValueError(
        f"The data of the processes do not make up one batch. Process {replicas.index()} has the "
        f"shapes {[tuple(rows.shape) for rows in own]}. Pad all to the same sizes behind the first "
        "axis, and give the same rows to processes with the same `distribution.data_shard_id`."
    )


def _together(collective: Callable[[Tensor], Any], values: list[Native]) -> Tensors:
    """Runs `collective`, which works in place, once on all the values of each dtype."""
    kinds, results = collections.defaultdict(list), list(values)
    for place, value in enumerate(values):
        kinds[value.dtype].append(place)
    for dtype, places in kinds.items():
        parts = [values[place].detach().to(private.torch_device()).ravel() for place in places]
        joined = torch.cat(parts).to(torch.float32 if dtype == torch.bfloat16 else dtype)
        collective(joined)
        for place, part in zip(places, joined.split(list(map(len, parts))), strict=True):
            results[place] = part.view(values[place].shape).to(values[place])
    return results


class Replicas(interface.Replicas):
    are_apart = True
    in_use = staticmethod(distributed.is_initialized)

    def count(self) -> int:
        return 1 if (group := _group.get()) is None else group.size()

    def processes(self) -> int:
        return distributed.get_world_size() if is_sharded() else self.count()

    def index(self) -> int:
        return 0 if (group := _group.get()) is None else group.rank()

    def dealing(self, model: keras.Model | None) -> interface.Dealing:
        distribution = keras.distribution.distribution()
        shards_data = getattr(distribution, "auto_shard_dataset", False)
        stride = distribution.num_data_shards if shards_data else 1
        with meeting():
            return interface.Dealing(self.count(), self.count(), (self.index(),), stride)

    def from_processes(self, model: keras.Model | None, numbers: list[int]) -> list[list[int]]:
        with meeting():
            return self.all_gather(torch.tensor([numbers], dtype=torch.int64)).tolist()

    def all_sum(self, values: Tensors) -> list[Native]:
        if self.count() == 1:
            return values
        return _together(lambda part: distributed.all_reduce(part, group=_group.get()), values)

    def all_gather(self, value: Native) -> Native:
        if self.count() == 1:
            return value
        # The replicas may have different numbers of rows, which no collective takes.
        sizes = self._from_each(len(value))
        parts = [value.new_zeros(size, *value.shape[1:]) for size in sizes]
        parts[self.index()] = value
        return self.all_sum([torch.cat(parts)])[0]

    def _from_each(self, number: int) -> list[int]:
        numbers = torch.zeros(self.count(), dtype=torch.int64)
        numbers[self.index()] = number
        return self.all_sum([numbers])[0].tolist()

    def _are_alike(self, description: Any) -> bool:
        return len(set(self._from_each(zlib.crc32(b"%a" % [description])))) == 1

    def check_alike(self, description: Any) -> None:
        if self.count() > 1 and not self._are_alike(description):
            raise ValueError(
                "The processes have taken different paths through the model or its hooks, so their "
                f"results cannot be added up. Process {self.index()} has {description}. Use every "
                "weight, and log and accumulate under the same keys, in all of them."
            )

    @contextlib.contextmanager
    def with_all_rows(self) -> Iterator[None]:
        before = private_torch.collectives_so_far(distributed.group.WORLD)
        yield
        if private_torch.collectives_so_far(distributed.group.WORLD) != before:
            raise ValueError(
                "The loss calls `torch.distributed`, but it has the rows of all processes already, "
                "and would count them twice. Leave out that call, or give the model "
                "`whole_batch=False`."
            )

    def align(self, variables: list[keras.Variable]) -> None:
        if is_sharded() and _group.get() is None:
            with _among(distributed.group.WORLD):
                return self.align(variables)
        if self.count() == 1:
            return
        self.check_alike([tuple(variable.shape) for variable in variables])
        # Keras has cut each sharded variable from the first process's value.
        values = [x for x in map(private.stored_value, variables) if not isinstance(x, DTensor)]
        options = {"group": _group.get()}
        firsts = _together(lambda part: distributed.broadcast(part, group_src=0, **options), values)
        for value, first in zip(values, firsts, strict=True):
            value.data.copy_(first)  # It is no change that an open run has to be told of.

    def once(
        self, function: Callable[[Callable[[], None]], _Result], updates: state.Updates
    ) -> _Result:
        if self.count() > 1:
            updates = {key: (v, self.aggregated(v, x)) for key, (v, x) in updates.items()}
        return function(lambda: state.commit(updates))
