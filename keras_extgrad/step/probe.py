"""Finds out, without computing anything, which sites a model calls and what they carry."""

from typing import Any

import keras

from keras_extgrad import backend, private
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key
from keras_extgrad.step import interception
from keras_extgrad.values import state, structure


class Probe(interception.Observer):
    """One symbolic forward pass in training mode, which also builds the model.

    Attributes:
        activations: The first activation at each site, as `keras.KerasTensor`s, in call order.
        in_loops: The sites that were called inside compiled control flow.
        at_output: The sites whose activation is the model's output itself.
    """

    def __init__(self, model: keras.Model, inputs: Any) -> None:
        super().__init__(model)
        self.activations: dict[Key, Any] = {}
        self.in_loops: set[Key] = set()
        outer = private.stateless_scope()
        skeletons = []

        def run(x: Any) -> list[Any]:
            self.activations = {}
            scope = state.Scope()
            scope.parent = outer
            with scope, self.observing():
                model._forward(x, training=True)
            ids = {k: list(map(id, structure.flatten(v)[0])) for k, v in self.activations.items()}
            self.at_output = {key for key in ids if ids[key] == ids.get(MODEL_OUTPUT)}
            leaves, skeleton = structure.flatten(self.activations)
            skeletons.append(skeleton)
            return leaves

        with private.isolated(), backend.random_state()():
            try:
                with keras.StatelessScope(initialize_variables=False):
                    specs = private.compute_output_spec(run, inputs)
            finally:
                # Leaving a scope gives the new variables their values, which no trace may hold.
                with backend.outside_trace(), keras.StatelessScope():
                    pass
        self.activations = structure.unflatten(skeletons[-1], specs)

    def wants(self, key: Key) -> bool:
        return True

    def visit(self, key: Key, activation: Any) -> Any:
        if self.in_control_flow:
            self.in_loops.add(key)
        else:
            self.activations.setdefault(key, activation)
        return activation

    def opaque_part(self, key: Key) -> Any:
        """An object at a site that holds tensors where `keras.tree`, and so a hook, cannot look."""
        parts = keras.tree.flatten(self.activations.get(key))
        return next(
            (p for p in parts if not structure.is_tensor(p) and structure.flatten(p)[0]), None
        )

    def can_hook(self, key: Key) -> bool:
        return self.carries_floats(key) and key not in self.in_loops and not self.opaque_part(key)

    def carries_floats(self, key: Key) -> bool:
        leaves = structure.flatten(self.activations.get(key))[0]
        return any(keras.backend.is_float_dtype(leaf.dtype) for leaf in leaves)
