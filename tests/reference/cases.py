"""Draws a model, its losses, its hooks and a way to train it, as plain data."""

import random
from typing import NamedTuple

import numpy as np

ROWS, WIDTH = 8, 4
HEADS = {"a": 3, "b": 2, "c": 2}  # Their widths. Every other layer has `WIDTH`.
RATE, MOMENTUM = 0.1, 0.5

ROW_MEANS = ["mse", "huber", "softmax", "sigmoid", "logits", "function"]
COMBINERS = ["upgrad", "mgda", "pcgrad", "unit_length"]
# These take any tensors, so they may also sit at a head or at the model's output.
ANYWHERE = [
    *("scale", "schedule", "reverse", "stop", "lambda", "host_lambda", "monitor"),
    *("clip_norm", "clip_value", "clip_row_norm", "clip_row_value"),
    *("supply", "supply_add", "supply_rows", "supply_labels"),
]
LEARNERS = ["own_head", "teacher", "borrowed_head"]
HIDDEN_ONLY = ["noise", "feedback", "centre", "penalty", *LEARNERS]
HOOKS = [*ANYWHERE, *HIDDEN_ONLY, "weight_gradients", "example_norms", *COMBINERS]

RECORDING = ["record", "recompute", "sum_of_chunks"]
BY_HAND = ["gradients", "mean_of_chunks", "edited", "list", *RECORDING]
DRIVERS = ["fit", "micro_batches", "attached_fit", "attached_loop", *BY_HAND]


class Call(NamedTuple):
    """A call of a layer, on the sum of some earlier results. Result 0 is the model's input."""

    layer: str
    inputs: tuple


class Hook(NamedTuple):
    """`at` holds layers' names, and "<name" for a layer's input. It is empty if left out."""

    kind: str
    at: tuple


class Case:
    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        pick, chance = self._random.choice, self._chance
        self.driver = DRIVERS[seed % len(DRIVERS)]
        self.in_fit_step = self.driver in BY_HAND and chance(0.35)
        self.mode = pick(["eager", "graph", "xla"])
        self.accumulation = 2 if chance(0.2) else None
        self.loss_scale = 64.0 if chance(0.2) else None
        self.steps = 4 if self.accumulation else pick([2, 3])
        self.micro_batches = pick([2, 3]) if self.driver == "micro_batches" else 1

        self.heads = list(HEADS)[: pick([2, 3])]
        self._draw_network()
        kinds = [*ROW_MEANS, "sum"]
        self.losses = {head: pick(kinds) for head in self.heads}
        self.loss_weights = {head: pick([1.0, 1.0, 0.5, 2.0]) for head in self.heads}
        self.has_sample_weights = chance(0.4)
        self.compute_loss = pick([None, None, "average", "term"])
        self.penalties = [kind for kind in ("kernel", "activity", "add_loss") if chance(0.4)]

        count = 3 if chance(0.25) else 2
        self.hooks = []
        while len(self.hooks) < count:
            hook = self._draw_hook()
            if self._has_one_meaning(hook):
                self.hooks.append(hook)

    def __repr__(self):
        return "\n".join(f"{k}: {v}" for k, v in vars(self).items() if not k.startswith("_"))

    def _chance(self, probability):
        return self._random.random() < probability

    def _draw_network(self):
        """Sets `calls`, and `layers`, which has the kind of each layer by its name."""
        self.layers, self.calls = {}, []

        def call(name, kind, *inputs):
            self.layers[name] = kind
            self.calls.append(Call(name, inputs))
            return len(self.calls)

        top = stem = call("stem", "dense", 0)
        # Micro-batches change what it computes, and a loop on JAX has to carry its state itself.
        if self._chance(0.35) and self.driver not in ("micro_batches", "attached_loop"):
            top = call("norm", "batch_norm", top)
        kind = self._random.choice(["dense", "gate"])
        shape = self._random.choice(["once", "chained", "joined", "apart"])
        top = call("block", kind, top)
        if shape == "chained":
            top = call("block", kind, top)
        tops = [top]
        if shape in ("joined", "apart"):
            tops.append(call("block", kind, call("side", "dense", 0)))
        if shape == "apart":
            sources = [tops[:1], tops[1:], tops]
        else:
            trunk = call("trunk", "dense", *tops)
            sources = [[trunk], [trunk, stem] if self._chance(0.3) else [trunk], [trunk]]
        sources[0] = [call("neck", "gate", *sources[0])]
        for head, inputs in zip(self.heads, sources, strict=False):
            call(head, "head", *inputs)

    def below(self, layer):
        """The layers whose results some call of `layer` depends on."""
        found = set()
        waiting = [i for call in self.calls if call.layer == layer for i in call.inputs]
        while waiting:
            if index := waiting.pop():
                found.add(self.calls[index - 1].layer)
                waiting += self.calls[index - 1].inputs
        return found

    def _draw_hook(self):
        pick, chance = self._random.choice, self._chance
        kind = pick(HOOKS)
        # These change what every other hook means, so they get more draws where they can run.
        if not (self.driver.startswith("attached") or self.has("example_norms", *COMBINERS)):
            if chance(0.2):
                kind = pick(COMBINERS)
            elif chance(0.15) and "norm" not in self.layers and self.driver not in RECORDING:
                kind = "example_norms"
        hidden = [name for name in self.layers if name not in self.heads]
        if kind in COMBINERS:
            shared = [n for n in hidden if all(n in self.below(head) for head in self.heads)]
            return Hook(kind, (pick(shared),) if chance(0.5) else ())
        if kind == "example_norms" or (kind not in HIDDEN_ONLY and chance(0.15)):
            return Hook(kind, ())
        if kind == "weight_gradients":
            return Hook(kind, tuple(self._random.sample(list(self.layers), 2)))
        if kind in ("noise", *LEARNERS):
            return Hook(kind, (pick(hidden),))
        sites = [*hidden, "<block", "<neck", *(self.heads if kind in ANYWHERE else ())]
        taken = [site for hook in self.hooks for site in hook.at if site in sites]
        if taken and chance(0.3):
            return Hook(kind, (pick(taken),))
        return Hook(kind, tuple(self._random.sample(sites, 2 if chance(0.25) else 1)))

    def _has_one_meaning(self, hook):
        """False where the result depends on something that the manual leaves open."""
        if hook.kind == "pcgrad" and len(self.heads) > 2:  # Its order is random.
            return False
        if hook.kind == "own_head" and self.driver == "attached_loop":  # The loop picks weights.
            return False
        if hook.kind in COMBINERS and hook.at and any(hook.at == c.at for c in self.combiners):
            return False
        if self._feeds_back_across_losses([*self.hooks, hook]):
            return False
        sees_one_part = hook.kind in ("clip_norm", "noise") or (hook.kind in COMBINERS and hook.at)
        return not (sees_one_part and self.micro_batches > 1)

    def _feeds_back_across_losses(self, hooks):
        """True if a combiner must decide whether a loss reaches a weight by feedback alone."""
        sites = [site.lstrip("<") for hook in hooks if hook.kind == "feedback" for site in hook.at]
        fed = {layer for site in sites for layer in (site, *self.below(site))}
        at_weights = any(hook.kind in COMBINERS and not hook.at for hook in hooks)
        return at_weights and not all(fed <= self.below(head) for head in self.heads)

    @property
    def combiners(self):
        return [hook for hook in self.hooks if hook.kind in COMBINERS]

    def has(self, *kinds):
        return any(hook.kind in kinds for hook in self.hooks)

    def initial_weights(self):
        """Every variable of the model and of its hooks, by "<layer or hook>/<variable>"."""
        shapes = {}
        for name, kind in self.layers.items():
            width = HEADS.get(name, WIDTH)
            if kind == "batch_norm":
                keys = ("gamma", "beta", "moving_mean", "moving_variance")
                shapes |= {f"{name}/{key}": (width,) for key in keys}
            else:
                shapes |= {f"{name}/kernel": (WIDTH, width), f"{name}/bias": (width,)}
        for index, hook in enumerate(self.hooks):
            if hook.kind in ("own_head", "teacher"):
                shapes[f"hook{index}/kernel"] = (WIDTH, WIDTH)
            if hook.kind == "centre":
                shapes[f"hook{index}/mean"] = (WIDTH,)
        generator = np.random.default_rng(self.seed)
        weights = {}
        for name, shape in shapes.items():
            values = generator.normal(size=shape) * (0.6 if name.endswith("kernel") else 0.05)
            weights[name] = (values + name.endswith(("gamma", "variance"))).astype("float32")
        return weights

    def batches(self):
        """`(x, y, sample_weight)` for each step."""
        generator = np.random.default_rng([self.seed, 1])

        def labels(head):
            classes = generator.integers(HEADS[head], size=ROWS)
            if self.losses[head] == "logits":
                return classes[:, None]
            if self.losses[head] in ("softmax", "sigmoid"):
                return np.eye(HEADS[head])[classes]
            return generator.normal(size=(ROWS, HEADS[head]))

        def batch():
            x = generator.normal(size=(ROWS, WIDTH)).astype("float32")
            y = {head: labels(head).astype("float32") for head in self.heads}
            weights = generator.uniform(0.2, 2.0, ROWS).astype("float32")
            return x, y, weights if self.has_sample_weights else None

        return [batch() for _ in range(self.steps)]
