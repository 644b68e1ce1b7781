"""Uses each private name of PyTorch as the package does."""

import subprocess
import sys

import pytest

from tests.compat.stack import running_code
from tests.support import BACKEND

if BACKEND != "torch":
    pytest.skip("They run with the PyTorch backend.", allow_module_level=True)

import torch
from torch.utils.checkpoint import checkpoint

from keras_extgrad.compat import torch as private


def test_the_module_loads_without_keras():
    script = "import sys, keras_extgrad.compat.torch; assert 'keras' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_transformation_has_a_level_and_can_be_left():
    def function(x):
        assert private.transform_level() is not None and private.is_wrapped(x)
        with private.without_transforms():
            assert private.transform_level() is None and not private.is_wrapped(torch.ones(2) * 2)
        with private.allowing_requires_grad(True):
            x.detach().requires_grad_()
        return x.sum()

    assert private.transform_level() is None
    torch.func.grad(function)(torch.ones(2))


def test_forward_mode_has_a_level():
    with torch.autograd.forward_ad.dual_level():
        assert private.forward_level() >= 0
    assert private.forward_level() < 0


def test_a_mapped_tensor_is_unwrapped_with_the_axes_that_it_shows():
    whole, found = torch.rand(2, 3, 4), []
    torch.func.vmap(lambda x: found.extend(private.unwrap(x)) or x, in_dims=1)(whole)
    assert torch.equal(found[0], whole) and found[1] == [0, 2]


def test_the_gradient_of_a_batched_backward_pass_is_unwrapped():
    x, seeds, found = torch.ones(2, requires_grad=True), torch.rand(3, 2), []
    y = x * 1
    y.register_hook(lambda g: found.extend([private.is_wrapped(g), *private.unwrap(g)]))
    torch.autograd.grad(y, x, seeds, is_grads_batched=True)
    assert found[0] and torch.equal(found[1], seeds) and found[2] == [1]


def test_a_dispatch_mode_sees_operations_until_it_is_switched_off():
    seen = []

    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket)
            return op(*args, **kwargs or {})

    with Mode():
        torch.rand(1)
        with private.without_dispatch_modes():
            torch.randn(1)
    assert seen == [torch.ops.aten.rand]


def test_only_some_operations_take_a_generator():
    assert private.takes_generator(torch.ops.aten.rand)
    assert not private.takes_generator(torch.ops.aten.native_dropout)


def test_the_precision_of_a_kernel_is_set_and_read():
    before = private.get_precision("mkldnn", "conv")
    private.set_precision("mkldnn", "conv", "bf16")
    try:
        assert torch.backends.mkldnn.conv.fp32_precision == "bf16"
        assert private.get_precision("mkldnn", "conv") == "bf16"
    finally:
        private.set_precision("mkldnn", "conv", before)


def test_a_change_in_place_gives_a_tensor_and_its_aliases_a_new_version():
    x = torch.ones(2)
    alias, before = x.detach(), private.tensor_version(x)
    x += 1
    assert private.tensor_version(alias) == private.tensor_version(x) != before


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpoint_is_recognised_from_inside(is_reentrant):
    def signs():
        code = running_code()
        marks = private.checkpoint_repeaters, private.checkpoint_replacers
        return [*(bool(code & mark) for mark in marks), private.has_saved_tensor_hooks()]

    found, x = [], torch.ones(1, requires_grad=True)
    checkpoint(lambda x: found.extend(signs()) or x * 2, x, use_reentrant=is_reentrant)
    assert found == [True, is_reentrant, not is_reentrant]
    assert not any(signs())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_module_hook_is_noticed(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}_hook")(lambda *_: None):
        assert any(private.module_hooks(module))
    assert not any(private.module_hooks(module))


def test_a_module_reads_its_tensors_from_its_tables():
    module, new = torch.nn.BatchNorm1d(2), torch.ones(2)
    private.parameter_table(module)["bias"] = private.buffer_table(module)["running_mean"] = new
    assert module.bias is new and module.running_mean is new


def test_a_process_group_counts_its_collectives():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        group = torch.distributed.group.WORLD
        before = private.collectives_so_far(group)
        assert private.collectives_so_far(group) == before
        torch.distributed.all_reduce(torch.ones(1))
        assert private.collectives_so_far(group) > before
    finally:
        torch.distributed.destroy_process_group()
