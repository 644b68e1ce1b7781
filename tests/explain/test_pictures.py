import numpy as np
import pytest

from keras_extgrad import explain
from tests.oracles import assert_close, normal

pytestmark = pytest.mark.once


def test_a_map_of_any_resolution_covers_its_image():
    x, signed, coarse = normal(2, 8, 6, 3), normal(2, 8, 6, 3, seed=1), normal(2, 4, 3)
    for given, shown in ((signed, signed.sum(-1)), (coarse, coarse)):
        panels = explain.plot(x, given, labels=["cat", "dog"]).axes
        image, overlay = panels[3].images
        assert panels[1].get_title() == "dog"
        assert_close(np.asarray(overlay.get_array()), shown[1])
        assert tuple(overlay.get_extent()) == tuple(image.get_extent())


def test_tokens_get_a_bar_each_and_features_their_names():
    values = normal(2, 3, 4)
    panel = explain.plot([["a", "fine", "film"], ["not", "for", "$5"]], values).axes[1]
    assert [label.get_text() for label in panel.get_xticklabels()] == ["not", "for", r"\$5"]
    assert_close(np.array([bar.get_height() for bar in panel.patches]), values[1].sum(-1))
    [panel] = explain.plot(normal(2, 2), normal(2, 2), labels=["age", "size"], rows=1).axes
    assert [label.get_text() for label in panel.get_xticklabels()] == ["age", "size"]


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(ValueError, match="for each input"):
        explain.plot({"a": normal(2, 3)}, {"a": normal(2, 3)})
    with pytest.raises(ValueError, match=r"\(3,\) and \(3,\).*batch axis"):
        explain.plot(normal(3), normal(3))
    with pytest.raises(ValueError, match="1 names for 3 bars"):
        explain.plot(normal(2, 3), normal(2, 3), labels=["age"])
