"""Explains a prediction of any Keras model by its gradients.

Every method runs in inference mode, changes nothing, and returns NumPy arrays. They share these:

- `model`: A Keras model, compiled or not. No gradient hook acts on an explanation.
- `x`: A batch in the structure that `predict` takes, or a dataset or a loader. An integer input
  gets `None`. For a KerasHub task it is raw text or images.
- `target`: A class, one class for each row, or a function that takes the model's output and
  returns one score for each row. The default is the predicted class. The score of a class behind
  a softmax or sigmoid is its logit. A single sigmoid unit has the classes 0 and 1, and the score
  of class 0 is minus the logit.
- `at`: A site, such as an `Embedding` layer, to explain in place of the inputs. Several sites give
  a list, and one that is called several times a tuple. Of a tied embedding, only lookups count.
- `batch_size`: The most rows that go through the model at once, unless they belong together.
- `verbose`: 1 for a progress bar and 0 for none. By default only a dataset has one.
"""

from keras_extgrad import _naming_versions

with _naming_versions():
    from keras_extgrad.explain.methods import (
        grad_cam,
        guided_backprop,
        integrated_gradients,
        saliency,
        smoothgrad,
    )
    from keras_extgrad.explain.pictures import plot

__all__ = ["grad_cam", "guided_backprop", "integrated_gradients", "plot", "saliency", "smoothgrad"]
