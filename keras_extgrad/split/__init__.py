"""Split learning: the first layers train here, and the rest on a server."""

import importlib.util

import lazy_loader

from keras_extgrad import _naming_versions

# The names load on first use, so that a PyTorch server imports neither Keras nor TensorFlow.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _require_extra() -> None:
    for module in ("grpc", "grpc_health", "safetensors"):
        if importlib.util.find_spec(module) is None:
            raise ImportError(
                f"Split learning needs the module {module!r}. In a clone of keras_extgrad, run "
                '`pip install ".[split]"`.'
            )


def __getattr__(name: str) -> object:
    if name in __all__:
        _require_extra()
    with _naming_versions():
        return _load(name)
