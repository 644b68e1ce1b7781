"""Read, change or supply the gradient at any layer of a Keras model."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import lazy_loader
import wrapt

__version__ = "0.1.0"

# The releases in which the names that the package relies on are known to exist.
_SUPPORTED = {
    "keras": ">=3.15,<3.17",
    "tensorflow": ">=2.18.1,<2.23",
    "jax": ">=0.10,<0.13",
    "torch": ">=2.9,<2.14",
}

# The names in __init__.pyi load on first use, so that a PyTorch split server runs without Keras.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# The module of each class that a `.keras` file may name.
_SAVED_CLASSES = {
    **{name: "." for name in __all__ if name[0].isupper()},
    "PartitionedModel": ".stages.model",
    "Tap": ".core.taps",
    "Remote": ".split",
    "RemoteLayer": ".split",
}


@contextlib.contextmanager
def _naming_versions() -> Iterator[None]:
    """The context of an import, in which a name that a framework lacks points to its version."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        framework = str(_module_lacking(error)).partition(".")[0]
        if framework not in _SUPPORTED or framework not in sys.modules:
            raise
        supported = framework + _SUPPORTED[framework]
        raise ImportError(
            f"keras_extgrad {__version__} supports {supported}, but the installed {framework} "
            f"{sys.modules[framework].__version__} lacks a name that it needs: {error}. Run "
            f'`pip install "{supported}"`, or upgrade keras_extgrad.'
        ) from error


def _module_lacking(error: AttributeError | ImportError) -> str | None:
    if isinstance(error, ImportError):
        return error.name
    owner = error.obj
    return owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", None)


def __getattr__(name: str) -> Any:
    with _naming_versions():
        return _load(name)


class _Unloaded:
    """Stands in Keras's registry for a class until its module loads and registers it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def from_config(self, config: dict[str, Any]) -> Any:
        with _naming_versions():
            module = importlib.import_module(_SAVED_CLASSES[self.name], __name__)
            kind = getattr(module, self.name)
        return kind.from_config(config)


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
