"""Read, change or supply the gradient at any layer of a Keras model."""

import importlib
from types import ModuleType
from typing import Any

import lazy_loader
import wrapt

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that a PyTorch split server runs without Keras.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# The module of each class that a `.keras` file may name.
_SAVED_CLASSES = {
    **{name: "." for name in __all__ if name[0].isupper()},
    "PartitionedModel": ".stages.model",
    "Tap": ".step.taps",
    "Remote": ".split",
    "RemoteLayer": ".split",
}


class _Unloaded:
    """Stands in Keras's registry for a class until its module loads and registers it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def from_config(self, config: dict[str, Any]) -> Any:
        module = importlib.import_module(_SAVED_CLASSES[self.name], __name__)
        return getattr(module, self.name).from_config(config)


def _register(keras: ModuleType) -> None:
    release = tuple(map(int, keras.__version__.split(".")[:2]))
    if keras.config.backend() == "torch" and release < (3, 16):
        raise ImportError(
            "On the PyTorch backend, keras_extgrad needs Keras 3.16 or newer, but "
            f"{keras.__version__} is installed. Run `pip install --upgrade keras`, or set "
            "KERAS_BACKEND to 'tensorflow' or 'jax'."
        )
    for name in _SAVED_CLASSES:
        keras.saving.get_custom_objects().setdefault(f"{__name__}>{name}", _Unloaded(name))


wrapt.register_post_import_hook(_register, "keras")
