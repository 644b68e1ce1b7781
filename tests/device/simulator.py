"""A PyTorch device "sim" that keeps its tensors in CPU memory and has a GPU's habits.

- PyTorch's engine runs its backward passes in a thread of their own.
- Its tensors do not mix with those of the CPU, other than scalars.
- It has a generator of its own.
- `traffic` counts the times that the host waits for it, and the bytes that go either way.

`tests/plugin.py` imports this ahead of Keras if `KERAS_TORCH_DEVICE` is "sim".
"""

import collections
import contextlib
import functools

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration, checkpoint

aten, CPU = torch.ops.aten, torch.device("cpu")
traffic = collections.Counter()
_generator = torch.Generator()


class _Module(backend_registration._DummyBackendModule):
    """`torch.sim`, after `torch.cuda`."""

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def device(self, index):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    manual_seed = manual_seed_all


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim", 0)

# An exception in a backward pass on a device that is written in Python aborts the process.
checkpoint._enable_checkpoint_early_stop = False


class Tensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory):
        layout = {"strides": memory.stride(), "storage_offset": memory.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, memory.shape, dtype=memory.dtype, device=DEVICE, **layout
        )
        tensor.memory = memory
        return tensor

    def __repr__(self):
        return f"sim {self.memory}"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("Cannot convert a sim tensor to NumPy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})


def _is_sim(device):
    return device is not None and torch.device(device).type == "sim"


def _run(op, *args, **kwargs):
    given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    stays = kwargs.get("device") is None or _is_sim(kwargs["device"])
    if op is aten.copy_.default:
        _count_copy(args[1], args[0].device)
    elif op is aten._to_copy.default:
        _count_copy(args[0], kwargs.get("device") or DEVICE)
    elif torch.Tag.data_dependent_output in op.tags or op is aten.nonzero.default:
        traffic["syncs"] += 1
    elif "_foreach" in op.name():
        for row in zip(*(arg for arg in args if isinstance(arg, list)), strict=True):
            row = list(filter(torch.is_tensor, row))
            _check_same_device(op, row if any(t.is_sim for t in row) else [])
    elif "index" not in op.name():
        _check_same_device(op, given)
    if _is_sim(kwargs.get("device")):
        kwargs["device"] = CPU
    inner, options = pytree.tree_map_only(Tensor, lambda t: t.memory, (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _own_generator() if is_random else contextlib.nullcontext():
        result = op(*inner, **options)
    first = op._schema.arguments[0].alias_info
    if first is not None and first.is_write:
        if isinstance(args[0], list):  # PyTorch leaves it to each device's kernels to count these.
            return torch.autograd.graph.increment_version(args[0])
        return args[0]
    return pytree.tree_map_only(torch.Tensor, Tensor, result) if stays else result


def _check_same_device(op, tensors):
    scalars_mix = op not in (aten.stack.default, aten.cat.default)
    if any(not t.is_sim and (t.ndim or not scalars_mix) for t in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")


def _count_copy(source, target):
    if source.is_sim != _is_sim(target):
        traffic.update(bytes=source.nbytes, syncs=int(source.is_sim))


@contextlib.contextmanager
def _own_generator():
    with torch.random.fork_rng([]):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


# The operations that take no tensor, and so would not reach `Tensor`.
_library = torch.library.Library("aten", "IMPL")
for _name in (
    *("empty.memory_format", "empty_strided", "zeros", "ones", "full", "scalar_tensor"),
    *("arange", "arange.start", "arange.start_step", "eye", "eye.m", "linspace"),
    *("rand", "rand.generator", "randn", "randint.low_generator", "normal.float_float"),
):
    _packet, _, _overload = _name.partition(".")
    _op = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_name, functools.partial(_run, _op), "PrivateUse1")


def _by_way_of_cpu(make):
    def wrapper(data, *args, device=None, **kwargs):
        if not _is_sim(device):
            return make(data, *args, device=device, **kwargs)
        return make(data, *args, **kwargs).to(device)

    return wrapper


class _Generators(type):
    """A device that is written in Python cannot have generators, so it gets the CPU's kind."""

    def __call__(cls, device="cpu"):
        return type(_generator)("cpu" if _is_sim(device) else device)

    def __instancecheck__(cls, value):
        return isinstance(value, type(_generator))


torch.as_tensor, torch.tensor = map(_by_way_of_cpu, (torch.as_tensor, torch.tensor))
torch.Generator = _Generators("Generator", (), {})
