"""The processes of a `torch.distributed` group, as replicas.

They meet only in the steps of `fit` and `evaluate`. A call by hand elsewhere is one process's own
affair, so that the first process can look at a gradient while the others wait.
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

from keras_extgrad import private
from keras_extgrad.values import state
from keras_extgrad.values.types import Tensor, Tensors

from .. import interface

_Result = TypeVar("_Result")

_group = contextvars.ContextVar[Any]("group", default=None)


@contextlib.contextmanager
def meeting() -> Iterator[None]:
    """A context in which the processes that stock `fit` would average over are replicas."""
    distribution, group = keras.distribution.distribution(), None
    if distribution is not None and not isinstance(distribution, keras.distribution.DataParallel):
        raise ValueError(
            f"ExtGradModel does not support {type(distribution).__name__} on the PyTorch backend. "
            "Use `keras.distribution.DataParallel`, or give stages their devices."
        )
    if distributed.is_initialized():
        group = distributed.group.WORLD
        if distribution is not None:
            group = distribution.device_mesh.backend_mesh.get_group(distribution.batch_dim_name)
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def _together(collective: Callable[[Tensor], Any], values: Tensors) -> Tensors:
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

    def count(self) -> int:
        return 1 if (group := _group.get()) is None else group.size()

    def processes(self) -> int:
        return self.count()

    def index(self) -> int:
        return 0 if (group := _group.get()) is None else group.rank()

    def dealing(self, model: keras.Model | None) -> interface.Dealing:
        distribution = keras.distribution.distribution()
        is_sharded = getattr(distribution, "auto_shard_dataset", False)
        stride = distribution.num_data_shards if is_sharded else 1
        with meeting():
            return interface.Dealing(self.count(), self.count(), (self.index(),), stride)

    def from_processes(self, model: keras.Model | None, numbers: list[int]) -> list[list[int]]:
        with meeting():
            return self.all_gather(torch.tensor([numbers], dtype=torch.int64)).tolist()

    def averages_gradients(self) -> bool:
        return distributed.is_initialized() and distributed.get_world_size() > 1

    def all_sum(self, values: Tensors) -> Tensors:
        if self.count() == 1:
            return values
        return _together(lambda part: distributed.all_reduce(part, group=_group.get()), values)

    def all_gather(self, value: Tensor) -> Tensor:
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

    def check_alike(self, description: Any) -> None:
        if self.count() > 1 and len(set(self._from_each(zlib.crc32(b"%a" % [description])))) > 1:
            raise ValueError(
                "The processes have taken different paths through the model or its hooks, so their "
                f"results cannot be added up. Process {self.index()} has {description}. Use every "
                "weight, and log and accumulate under the same keys, in all of them."
            )

    def align(self, variables: list[keras.Variable]) -> None:
        if self.count() == 1:
            return
        self.check_alike([tuple(variable.shape) for variable in variables])
        values, options = list(map(private.stored_value, variables)), {"group": _group.get()}
        firsts = _together(lambda part: distributed.broadcast(part, group_src=0, **options), values)
        for value, first in zip(values, firsts, strict=True):
            value.data.copy_(first)  # It is no change that an open run has to be told of.

    def once(
        self, function: Callable[[Callable[[], None]], _Result], updates: state.Updates
    ) -> _Result:
        if self.count() > 1:
            updates = {key: (v, self.aggregated(v, x)) for key, (v, x) in updates.items()}
        return function(lambda: state.commit(updates))
