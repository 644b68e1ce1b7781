"""Noise from PyTorch's generators, seeded anew for each step."""

import functools

import numpy as np
import torch

from keras_extgrad.compat import flow_torch
from keras_extgrad.values.types import Native, Tensor, Tensors

from . import base


class Privacy(base.Privacy):
    reader = flow_torch.Reader

    def with_noise(
        self, values: Tensors, stddev: Native, key: np.ndarray, count: Tensor
    ) -> Tensors:
        random = np.random.default_rng([*key, int(count)])
        generator = functools.cache(functools.partial(_generator, random))

        def add(x: Native) -> Tensor:
            device = x.device if x.is_cuda else torch.device("cpu")
            noise = torch.randn(x.shape, generator=generator(device), dtype=x.dtype, device=device)
            return noise.to(x.device).mul_(stddev.to(x.device)).add_(x)

        return list(map(add, values))


def _generator(random: np.random.Generator, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(int(random.integers(2**63)))
    if device.type == "cpu":
        # It has kept only 32 bits of that seed. Its state is 3 words of header, and then 624.
        state = generator.get_state()
        state.view(torch.int64)[3:627] = torch.from_numpy(random.integers(2**32, size=624))
        generator.set_state(state)
    return generator
