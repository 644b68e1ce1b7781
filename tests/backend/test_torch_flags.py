"""PyTorch's process-wide flags, inside and after `full_precision`."""

import contextlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import torch

import keras_extgrad as kx
from keras_extgrad import pytorch
from tests.oracles import assert_close, normal
from tests.support import BACKEND

# No setter brings back the flags of a new process, so each setting is tried in a fork of one.
FLAGS = """
import os, torch
from torch import backends
from keras_extgrad import pytorch

KERNELS = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn

def or_error(read):
    try:
        return read()
    except RuntimeError:
        return "error"

def flags():
    own = [kernel.fp32_precision for kernel in (*KERNELS, backends.cudnn.conv, backends.cudnn.rnn)]
    older = torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32
    return backends.cudnn.enabled, own, list(map(or_error, older))

def now_and_later():
    found = [flags()]
    for parent in (backends, backends.cudnn):
        for value in ("tf32", "ieee", "none"):
            parent.fp32_precision = value
            found.append(flags())
    return found

def after_full_precision():
    with pytorch.full_precision():
        assert all(kernel.fp32_precision == "ieee" for kernel in KERNELS)
        assert not backends.cudnn.enabled and not backends.cuda.matmul.allow_tf32
    return now_and_later()

def in_fork(setting, function):
    reading, writing = os.pipe()
    if not os.fork():
        exec(setting)
        os.write(writing, repr(function()).encode())
        os._exit(0)
    os.close(writing)
    return os.read(reading, 2**16)

for setting in (
    "",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.mkldnn.set_flags(_fp32_precision='bf16')",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = True, False",
    "backends.cudnn.enabled = False",
):
    assert in_fork(setting, after_full_precision) == in_fork(setting, now_and_later) != b"", setting
"""


@pytest.mark.once
@pytest.mark.skipif(sys.platform == "win32", reason="It forks.")
def test_every_flag_is_left_as_it_was_and_goes_on_inheriting():
    subprocess.run([sys.executable, "-c", FLAGS], check=True)


def test_passes_that_overlap_keep_full_precision_until_the_last_has_ended():
    def flags():
        return torch.backends.cudnn.enabled, torch.backends.mkldnn.conv.fp32_precision

    before = flags()
    with contextlib.ExitStack() as first, contextlib.ExitStack() as second:
        first.enter_context(pytorch.full_precision())
        second.enter_context(pytorch.full_precision())
        first.close()
        assert flags() == (False, "ieee")
    assert flags() == before


@pytest.mark.skipif(BACKEND != "torch", reason="The layer is written in PyTorch.")
def test_a_layer_may_set_the_flags_of_cudnn():
    class WithoutCudnn(keras.Layer):
        def call(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return 2 * x

    dense, x = keras.layers.Dense(1, use_bias=False), normal(4, 3)
    model = kx.ExtGradModel(keras.Sequential([keras.Input((3,)), dense, WithoutCudnn()]))
    norms = model.gradient_norms(x, loss=lambda y, output: output[:, 0])
    assert_close(norms, 2 * np.linalg.norm(x, axis=1))
