"""Runs a `torch.nn.Module` as a pure function of arrays or tensors, and steps its optimizer."""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import torch

from keras_extgrad import pytorch
from keras_extgrad.compat import torch as private_torch
from keras_extgrad.values import structure, tensors

# NumPy arrays, or on the PyTorch backend, tensors.
Arrays = Mapping[str, Any]

# A call swaps tensors into the module, sets its mode and seeds PyTorch's one generator.
_lock = threading.RLock()


class Bridge:
    """A module and its optimizer, out of the sight of Keras's tracking.

    The values that a call uses come in as arguments, so a call changes nothing, can be repeated,
    and can be differentiated after later updates.

    Attributes:
        tensors: The module's parameters and buffers, by name.
        buffers: The names of the buffers.
        trained: The names of the parameters that the optimizer trains.
    """

    def __init__(self, module: Any, optimizer: Any, layer: str) -> None:
        if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"`module` must be an unscripted torch.nn.Module, but is {module!r}.")
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"`optimizer` must be a torch.optim.Optimizer, but is {optimizer!r}. "
                "Make one with, say, `torch.optim.Adam(module.parameters())`."
            )
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise TypeError(
                f"The optimizer of '{layer}' gets dense gradients and no closure, which "
                f"{type(optimizer).__name__} cannot work with. Use another, such as Adam."
            )
        self.module, self._layer = module, layer
        self.optimizer: Any = optimizer
        self.buffers = [name for name, _ in module.named_buffers()]
        self.tensors = dict([*module.named_parameters(), *module.named_buffers()])
        if any(map(torch.nn.parameter.is_lazy, self.tensors.values())):
            raise ValueError(f"The module of '{layer}' is lazy. Call it once before you wrap it.")
        groups = [] if optimizer is None else optimizer.param_groups
        stepped = {id(parameter) for group in groups for parameter in group["params"]}
        if foreign := stepped - set(map(id, self.tensors.values())):
            raise ValueError(
                f"The optimizer of '{layer}' has {len(foreign)} parameters that are not its "
                "module's. Make it from `module.parameters()`, and use it for this module only."
            )
        self._stepped = [name for name, tensor in self.tensors.items() if id(tensor) in stepped]
        self._specs: dict[Any, Any] = {}
        # What the batches so far add to each parameter's mean gradient, until the optimizer steps.
        self._means: dict[str, torch.Tensor] = {}
        self._note_versions()

    @property
    def trained(self) -> list[str]:
        return [name for name in self._stepped if self.tensors[name].requires_grad]

    @property
    def is_edited(self) -> bool:
        """Whether someone else has changed the module's tensors since `read` or `write`."""
        return self._versions != list(map(private_torch.tensor_version, self.tensors.values()))

    def _note_versions(self) -> None:
        self._versions = list(map(private_torch.tensor_version, self.tensors.values()))

    def read(self) -> dict[str, np.ndarray]:
        """Returns views of the module's values."""
        self._note_versions()
        return {name: _to_numpy(tensor) for name, tensor in self.tensors.items()}

    def write(self, values: Arrays) -> None:
        with _lock, torch.no_grad():
            for name, value in values.items():
                self.tensors[name].copy_(_to_torch(value))
            self._note_versions()

    def forward(
        self, arguments: Any, saves: bool, *, training: bool, frozen: bool, trained: list[str]
    ) -> tuple[Any, Any]:
        """Returns the output with the new buffers, and what `backward` needs."""
        inputs, values, seed = arguments
        if self.is_edited:
            raise RuntimeError(
                f"The module of layer '{self._layer}' was changed from outside, so it differs from "
                "the layer's weights. Call `layer.copy_from_module()` to use the new values."
            )
        own = next((t for t in self.tensors.values() if t.is_floating_point()), torch.zeros(()))
        mode = self._mode(training, frozen, saves)
        with _lock, torch.set_grad_enabled(saves), mode, _seeded(seed, own.device):
            state = {
                name: _to_torch(value).to(self.tensors[name]) for name, value in values.items()
            }
            for name in trained:
                state[name].requires_grad_()
            leaves = keras.tree.map_structure(lambda array: _leaf(array, own), inputs)
            # A leaf cannot be changed in place, as a first `ReLU(inplace=True)` would.
            given = keras.tree.map_structure(torch.clone, leaves)
            args = tuple(given) if isinstance(given, list | tuple) else (given,)
            args, kwargs = ((), given) if isinstance(given, dict) else (args, {})
            output = structure.plain(torch.func.functional_call(self.module, state, args, kwargs))
        changed = self.buffers if training and not frozen else []
        result = structure.map_present(_plain, (output, {n: state[n] for n in changed}))
        return result, (output, (leaves, {name: state[name] for name in trained}))

    def backward(self, saved: Any, gradient: Any) -> Any:
        """Returns the gradients of the inputs and the parameters, and which parameters got one."""
        output, sources = saved
        pairs = zip(keras.tree.flatten(output), keras.tree.flatten(gradient), strict=True)
        seeded = [(y, _to_torch(g).to(y)) for y, g in pairs if g is not None and y.requires_grad]
        leaves = [leaf for leaf in keras.tree.flatten(sources) if leaf.requires_grad]
        found: Any = [None] * len(leaves)
        if seeded and leaves:
            outputs, seeds = zip(*seeded, strict=True)
            found = pytorch.grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
        by_id = {id(leaf): g for leaf, g in zip(leaves, found, strict=True) if g is not None}

        def of(leaf: Any) -> torch.Tensor | None:
            if not leaf.requires_grad:
                return None
            return _plain(by_id[id(leaf)] if id(leaf) in by_id else torch.zeros_like(leaf))

        reached = np.array([id(leaf) in by_id for leaf in sources[1].values()], "int32")
        return *keras.tree.map_structure(of, sources), reached

    def step(
        self, values: Arrays, gradients: Arrays, reached: Any, place: Any, batches: int
    ) -> Arrays:
        """Takes the gradients of one of some `batches`, and at the last runs the optimizer.

        It starts from `values`, and returns the new ones.
        """
        with _lock:
            self.write(values)
            if int(place) == 0:
                self._means.clear()
            # As in PyTorch, momentum and weight decay skip a parameter that got no gradient.
            for name, count in zip(self.trained, reached.tolist(), strict=True):
                if count:
                    share = _to_torch(gradients[name]).to(self.tensors[name]) / batches
                    self._means[name] = self._means[name] + share if name in self._means else share
            if int(place) < batches - 1:
                return {name: self.tensors[name].detach().clone() for name in gradients}
            self.optimizer.zero_grad()
            for name in list(self._means):
                self.tensors[name].grad = self._means.pop(name)
            try:
                self.optimizer.step()
            finally:
                self.optimizer.zero_grad()
                self._note_versions()
            return {name: self.tensors[name].detach().clone() for name in gradients}

    def output_spec(self, inputs: Any, *, training: bool, frozen: bool, dtype: str) -> Any:
        """The shapes and dtypes of the output, from a trial run for each new input shape."""
        key = repr(structure.map_present(lambda x: (tuple(x.shape), x.dtype), inputs)), training
        if key not in self._specs:
            is_open = any(None in spec.shape for spec in keras.tree.flatten(inputs))
            sizes = [(2, 32), (3, 64)] if is_open else [(0, 0)]
            trials = [self._trial(inputs, *size, training, frozen) for size in sizes]

            def spec(first: np.ndarray, last: np.ndarray) -> keras.KerasTensor:
                pairs = zip(first.shape, last.shape, strict=True)
                kind = {"f": dtype, "b": "bool"}.get(first.dtype.kind, "int32")
                return keras.KerasTensor(tuple(a if a == b else None for a, b in pairs), kind)

            self._specs[key] = structure.map_present(spec, trials[0], trials[-1])
        return self._specs[key]

    def _trial(self, inputs: Any, rows: int, length: int, training: bool, frozen: bool) -> Any:
        rng = np.random.default_rng(0)

        def example(spec: keras.KerasTensor) -> np.ndarray:
            shape = [(length if i else rows) if n is None else n for i, n in enumerate(spec.shape)]
            return np.asarray(rng.random(shape)).astype(spec.dtype)

        values = {name: tensor.detach().clone() for name, tensor in self.tensors.items()}
        arguments = keras.tree.map_structure(example, inputs), values, np.zeros(2, "uint32")
        (output, _), _ = self.forward(
            arguments, False, training=training, frozen=frozen, trained=[]
        )
        return structure.map_present(_to_numpy, output)

    @contextlib.contextmanager
    def _mode(self, training: bool, frozen: bool, saves: bool) -> Iterator[None]:
        before = [(part, part.training) for part in self.module.modules()]
        self.module.train(training)
        for part, _ in before:
            if frozen and getattr(part, "track_running_stats", False):
                part.eval()  # As a frozen BatchNormalization does in Keras.
        try:
            with pytorch.differentiable(part for part, _ in before if saves and not part.training):
                yield
        finally:
            for part, was_training in before:
                part.training = was_training

    def optimizer_arrays(self) -> dict[str, np.ndarray]:
        """The optimizer's state as arrays, one of which is JSON for all that is no tensor."""
        arrays: dict[str, np.ndarray] = {}

        def put_aside(tensor: Any) -> dict[str, str]:
            arrays[key := f"optimizer_{len(arrays)}"] = _to_numpy(torch.as_tensor(tensor))
            return {"array": key}

        text = json.dumps({**self.optimizer.state_dict(), "means": self._means}, default=put_aside)
        return {**arrays, "optimizer": np.frombuffer(text.encode(), "uint8")}

    def load_optimizer(self, store: Any) -> None:
        def fetch(item: dict[str, Any]) -> Any:
            return torch.tensor(np.array(store[item["array"]])) if set(item) == {"array"} else item

        saved = json.loads(np.array(store["optimizer"]).tobytes(), object_hook=fetch)
        saved["state"] = {int(index): slots for index, slots in saved["state"].items()}
        self._means = {name: x.to(self.tensors[name]) for name, x in saved.pop("means", {}).items()}
        self.optimizer.load_state_dict(saved)


@contextlib.contextmanager
def _seeded(seed: Any, device: torch.device) -> Iterator[None]:
    """Makes the module's random numbers follow from Keras's seed state."""
    # The CPU generator reads only 32 bits, so the two words are mixed and not joined.
    [mixed] = np.random.SeedSequence(tensors.to_numpy(seed).astype("uint32")).generate_state(1)
    # A recomputed stage would otherwise repeat these draws itself.
    with pytorch.seeded(int(mixed), device), private_torch.without_dispatch_modes():
        yield


def _leaf(array: Any, own: torch.Tensor) -> torch.Tensor:
    tensor = _to_torch(array)
    if tensor.is_floating_point():
        return tensor.to(own).requires_grad_()
    return tensor.to(own.device, torch.int64 if tensor.dtype == torch.int32 else None)


def _to_torch(array: Any) -> torch.Tensor:
    """Shares the array's memory, unless it is sharded."""
    if hasattr(array, "full_tensor"):
        return array.detach().full_tensor()
    if isinstance(array, torch.Tensor):
        return array.detach()
    return torch.from_dlpack(np.require(array, requirements="W"))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense()


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the tensor's memory, if it is dense and on the CPU."""
    tensor = tensor.to_dense()
    return tensors.to_numpy(tensor.float() if tensor.dtype == torch.float16 else tensor)
