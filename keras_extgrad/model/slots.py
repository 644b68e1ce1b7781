"""Gives a model's optimizer slots for the weights of its hooks, as those come and go."""

from keras_extgrad.compat import keras as private
from keras_extgrad.core import building
from keras_extgrad.model.lists import Lists


def shared_with_hooks(model: Lists) -> set[int]:
    """The `id` of each trainable weight that a hook has made or refers to."""
    held = {id(weight) for hook in model._hookset.hooks for weight in hook.weights}
    return held.intersection(map(id, model.trainable_weights)) if held else held


def build_optimizer(model: Lists) -> None:
    """Builds the optimizer, or gives it slots for the hooks' weights as they are now."""
    optimizer, hookset = getattr(model, "optimizer", None), model._hookset
    if optimizer is not None and not optimizer.built:
        with building.making_variables(model):
            optimizer.build(model.trainable_variables)
    elif optimizer is not None and hookset.has_new_weights:
        wanted = set(map(id, private.optimized_variables(optimizer))) | shared_with_hooks(model)
        optimize_only(model, wanted - model._runtime.dropped.difference(map(id, model.weights)))
    hookset.has_new_weights, model._runtime.dropped = False, set()


def optimize_only(model: Lists, wanted: set[int]) -> None:
    """Makes the built optimizer that of the model's variables whose `id` is `wanted`."""
    known, own = private.optimized_variables(model.optimizer), model.trainable_variables
    # Frozen weights keep their slots, and so do those of another model with this optimizer.
    new = wanted.difference(map(id, known))
    weights = [v for v in known if id(v) in wanted] + [v for v in own if id(v) in new]
    if list(map(id, weights)) == list(map(id, known)):
        return
    places = {id(variable): place for place, variable in enumerate(model.variables)}
    weights.sort(key=lambda variable: places.get(id(variable), len(places)))
    with building.making_variables(model):
        private.rebuild(model.optimizer, weights)
    model._renew()
