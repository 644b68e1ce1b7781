"""The one import of matplotlib, which is optional."""

from typing import Any


def subplots(rows: int, columns: int, size: tuple[float, float], **options: Any) -> Any:
    """A new figure of `size` inches, and its panels."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'Plotting needs matplotlib. In a clone, run `pip install ".[plot]"`.'
        ) from error
    return pyplot.subplots(rows, columns, figsize=size, layout="constrained", **options)
