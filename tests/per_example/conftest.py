import pytest

from keras_extgrad.per_example import terms


@pytest.fixture
def formed(monkeypatch):
    """The shape of each weight whose gradients are formed for all examples at once."""
    shapes, squares = [], terms.Explicit.squares

    def noting(term):
        shapes.append(tuple(term.values.shape[1:]))
        return squares(term)

    monkeypatch.setattr(terms.Explicit, "squares", noting)
    return shapes
