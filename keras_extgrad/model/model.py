"""The model that trains through hooks."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_extgrad import backend, versions
from keras_extgrad.attached import bypass, fitting, steps
from keras_extgrad.batch import parts, train
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core import gates, interception, recorder, update
from keras_extgrad.core.backward import Result
from keras_extgrad.core.logs import with_callbacks
from keras_extgrad.core.pending import Pending
from keras_extgrad.core.plan import SteppedNetwork
from keras_extgrad.core.pull import Route
from keras_extgrad.model import (
    applying,
    by_example,
    gradients,
    loops,
    predicting,
    run,
    saving,
    state_trees,
    submodels,
)
from keras_extgrad.model.binding import Binding
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.traces import Traces
from keras_extgrad.model.wrapper import Wrapper, redefines
from keras_extgrad.per_example import passes
from keras_extgrad.protocol import config as configs
from keras_extgrad.protocol.hook import GradientHook, Participant, learned_by, overrides
from keras_extgrad.values import tensors
from keras_extgrad.values.arguments import check_counts, check_flags
from keras_extgrad.values.types import Nested, Tensor, Tensors


@keras.saving.register_keras_serializable("keras_extgrad")
class ExtGradModel(Wrapper):
    """A Keras model whose gradients can be read, changed or supplied at any layer.

    ```python
    kx.ExtGradModel(net, hooks=[kx.Scale(0.1, at="encoder")])  # any Keras model
    kx.ExtGradModel(inputs, outputs, hooks=[...])  # functional


    class Mine(kx.ExtGradModel):  # subclassed: call super().__init__(hooks=[...])
        def call(self, x): ...
    ```

    Args:
        inputs: A Keras model, whose weights are shared and which is left as it is, or the inputs
            of a functional model. A subclass with its own `call` leaves it out.
        outputs: The outputs of a functional model.
        hooks: A `GradientHook` or a list of them. Hooks at one site run in this order.
        micro_batches: The number of parts in which `fit` computes each batch's gradients.
        whole_batch: Whether micro-batches and replicas give the whole batch's step, for any loss.
            If false, each part is a batch of its own, and counts by its rows.
        **kwargs: Those of `keras.Model`, such as `name`.
    """

    _binding: Binding
    _micro_batches: int
    # Hooks that were set during `fit`, and wait for its end.
    _next_hooks: tuple[GradientHook, ...] | None = None
    # The losses that the training step in progress has applied, or `None` outside one.
    _applied: Tensors | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__new__(cls)
        vars(model)["_arguments"] = configs.Arguments(cls, args, kwargs)
        return model

    def __init__(
        self,
        inputs: Any = None,
        outputs: Any = None,
        *,
        hooks: GradientHook | Sequence[GradientHook] = (),
        micro_batches: int = 1,
        whole_batch: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(inputs, outputs, **kwargs)
        patches.make("model")
        with private.isolated(), backend.devices.for_seeds():
            options = {"trainable": False, "aggregation": "only_first_replica"}
            step = keras.Variable("zeros", (), "int", name="extgrad_step", **options)
        has_own_loss = redefines(self, "compute_loss", Wrapper) or self._borrows_loss
        own = {"has_own_call": not self._only_wraps, "has_own_loss": has_own_loss}
        binding = Binding(SteppedNetwork(self, self._forward, step, **own))
        # Keras saves what it finds in `vars`, but counts as weights only what it sees assigned.
        self.__dict__.update(_binding=binding, _traces=Traces(), extgrad=saving.Progress(binding))
        self.call = self._observed(self.call)  # type: ignore[method-assign]
        self.hooks, self.micro_batches, self.whole_batch = hooks, micro_batches, whole_batch

    def __setattr__(self, name: str, value: Any) -> None:
        items = value.values() if isinstance(value, dict) else value
        items = items if isinstance(value, dict | list | tuple) else [value]
        if name == "hooks":
            object.__setattr__(self, name, value)
        elif any(isinstance(item, GradientHook) for item in items):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    @property
    def hooks(self) -> tuple[GradientHook, ...]:
        """The hooks, in the order in which they run. New ones take effect at the next `fit`."""
        return self._binding.hooks if self._next_hooks is None else self._next_hooks

    @hooks.setter
    def hooks(self, value: GradientHook | Sequence[GradientHook] | None) -> None:
        if hooks := loops.as_hooks(value):
            patches.make("hook")
        if self._binding.is_fitting:
            self.__dict__["_next_hooks"] = hooks
            return
        self._binding.set_hooks(hooks, self._declared_inputs)
        for hook in hooks:
            hook._settings.models.add(self)
        self.train_function = self.test_function = self.predict_function = None
        self._traces.clear()

    @property
    def micro_batches(self) -> int:
        """The number of parts in which `fit` computes each batch's gradients."""
        return self._micro_batches

    @micro_batches.setter
    def micro_batches(self, count: int) -> None:
        check_counts(micro_batches=count)
        self._micro_batches = int(count)
        private.retrace(self)

    @property
    def whole_batch(self) -> bool:
        """Whether micro-batches and replicas give the whole batch's step, for any loss."""
        return self._binding.network.whole_batch

    @whole_batch.setter
    def whole_batch(self, value: bool) -> None:
        check_flags(whole_batch=value)
        self._binding.network.whole_batch = bool(value)
        self._traces.clear()
        private.retrace(self)

    def sites(self) -> list[str]:
        """The names that `at` accepts. A subclass lists its taps once it has seen data."""
        return self._binding.site_names()

    # One step

    @backend.compiler.plain
    def fit_step(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        """Trains on one batch and returns the logs. Override it for one step on every backend."""
        hooks = self._binding.hooks
        return loops.around_step(self, hooks, self._step, is_own=False)(x, y, sample_weight)

    def _step(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        self._note_trace()
        bypass.forget(self)
        plan, part = self._binding.bind(x, y), parts.of_batch(x, y, sample_weight)
        plan = plan.paused if interception.state().paused else plan
        with backend.autodiff.postponing(self) as postponed:
            if plan.example_hooks:
                masked = self._binding.has_masks(x)
                pending, output = passes.step(plan, part, self.micro_batches, masked=masked)
            elif self.micro_batches == 1:
                pending, output = train.step(plan, part)
            else:
                masked = self._binding.has_masks(x)
                pending, output = train.split_step(plan, part, self.micro_batches, masked=masked)
        pending.updates.update(postponed)
        if redefines(self, "apply_gradients", ExtGradModel):
            self.apply_gradients(gradients.wrap(Result(pending, None, {}), output, self))
        else:
            self._apply(pending, is_from_pass=True)
        return _logs(self.compute_metrics(x, y, output, sample_weight), pending.loss)

    def _train_on(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        hooks = self._all_hooks() if redefines(self, "fit_step", ExtGradModel) else ()
        logs = loops.around_step(self, hooks, self.fit_step, is_own=True)(x, y, sample_weight)
        if redefines(self, "fit_step", ExtGradModel) and isinstance(logs, dict) and "loss" in logs:
            is_applied = any(logs["loss"] is loss for loss in self._applied or ())
            self._binding.logs.__dict__["has_own_loss"] = not is_applied
        if self._binding.logs.groups and isinstance(logs, dict):
            return dict(zip(logs, backend.values.fetch(list(logs.values())), strict=True))
        return logs

    def _test_on(self, x: Nested, y: Nested, sample_weight: Nested) -> dict[str, Tensor]:
        self._note_trace()
        plan = self._binding.bind(x, y)
        pending, output = train.test_step(plan, parts.of_batch(x, y, sample_weight))
        update.report(plan, self._binding.logs, pending)
        return _logs(self.compute_metrics(x, y, output, sample_weight), pending.loss)

    def _at_epoch_end(self, logs: Any, from_metrics: Any) -> Any:
        if self._binding.phase != "train":
            return from_metrics
        self._warn_of_skips()
        if not self._has_own_step:
            return from_metrics
        # Keras prefers its own running mean, which knows only the losses that were applied.
        if from_metrics is not logs and "loss" in logs:
            is_own = self._binding.logs.has_own_loss or from_metrics["loss"] == 0
            from_metrics = {**from_metrics, "loss": logs["loss"]} if is_own else from_metrics
        return {**from_metrics, **submodels.epoch_logs(self)}

    def _warn_of_skips(self) -> None:
        found = submodels.bindings(self) if self._has_own_step else [("", self._binding)]
        for _, binding in found:
            binding.logs.warn_of_skips()

    def reset_metrics(self) -> None:
        super().reset_metrics()
        for _, binding in submodels.bindings(self) if self._has_own_step else ():
            binding.reset_logs()
        for part in self._host_users():
            part._on_reset_metrics()

    @property
    def _has_own_step(self) -> bool:
        return any(redefines(self, name, ExtGradModel) for name in ("fit_step", "train_step"))

    @property
    def _is_callable(self) -> bool:
        """A subclass with a step of its own need not be."""
        return self.wrapped is not None or redefines(self, "call", Wrapper)

    # The same, by hand

    @backend.compiler.plain
    def record(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        training: bool = True,
        at: Any = (),
        recompute: bool = False,
        *,
        snapshot: bool = False,
        loss: Any = None,
    ) -> run.Run:
        """Runs the forward pass, and leaves the backward pass for later.

        Several runs may be open at once. Statistics and random state move on, as in any call.

        Args:
            x: The inputs.
            y: The labels, for the compiled loss and for hooks.
            sample_weight: Their weights.
            training: The mode of the layers. The default is training mode, with dropout on and
                statistics moving, so pass `False` to look at a trained model.
            at: The sites whose gradients `backward` is to report, as for `gradients`.
            recompute: Whether to keep only the inputs and the state, and to repeat the forward
                pass in `backward`.
            snapshot: Like `recompute`, and keeps a copy of the weights too, so that `backward`
                may follow an update on every backend.
            loss: As for `gradients`.
        """
        check_flags(recompute=recompute, snapshot=snapshot)
        request = self._request("record", (x, y, sample_weight), training, at, loss)
        for hook in request.plan.example_hooks:
            raise ValueError(
                f"Hook '{hook.name}' weighs each example's gradient, which `record` cannot find. "
                "Use `gradients`, which takes a `loss`, or make the call under `kx.paused()`."
            )
        return run.record(request, self._traces, recompute=recompute or snapshot, copy=snapshot)

    @backend.compiler.plain
    def gradients(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        at: Any = (),
        training: bool = True,
        per_loss: bool = False,
        loss: Any = None,
        create_graph: bool = False,
        weights: bool | Sequence[keras.Variable] = True,
        per_example: bool = False,
    ) -> Any:
        """Runs both passes through the hooks, and changes no weight, statistic or hook state.

        Statistics and random state move on when the result is given to `apply_gradients`.

        Args:
            x: The inputs.
            y: The labels.
            sample_weight: Their weights.
            at: The sites whose gradients to report. Behind a softmax or sigmoid that feeds a
                cross-entropy, that is the gradient of the logits.
            training: The mode of the layers. The default is training mode, with dropout on.
            per_loss: Whether to run one backward pass for each output's loss.
            loss: A loss for this call, in place of the compiled one: a function `loss(y, output)`,
                whose values are averaged, a `keras.Loss` or the name of one. Penalties still count.
                With any but a name, the call is compiled only inside a step.
            create_graph: Whether the result can be differentiated in its turn.
            weights: Whether to compute the weight gradients, or a list of the weights to give
                them for.
            per_example: Whether `weights` is to hold the gradient of each example's own loss,
                along a new first axis. The rest of the result is that of the mean of those losses.
                No weight regulariser counts, and no `on_example_norms` runs.

        Returns:
            `Gradients`, or with `per_loss` a dict of them by the name of the output.
        """
        check_flags(per_loss=per_loss, create_graph=create_graph, per_example=per_example)
        request = self._request("gradients", (x, y, sample_weight), training, at, loss)
        weights, chosen = gradients.choice(weights, self)
        options = {"per_loss": per_loss, "create_graph": create_graph, "weights": weights}
        if per_example or (request.plan.example_hooks and weights):
            self._binding.survey(request.data[0])
            found = by_example.gradients(request, self._traces, each=per_example, **options)
        else:
            found = run.gradients(request, self._traces, **options)
        if isinstance(found, dict):
            return {name: gradients.only(one, chosen) for name, one in found.items()}
        return gradients.only(found, chosen)

    @backend.compiler.plain
    def gradient_norms(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        training: bool = True,
        loss: Any = None,
    ) -> Tensor:
        """The norm of each example's gradient, over all trainable weights. It changes nothing.

        Those are the gradients of `gradients(per_example=True)`, which takes the same arguments,
        but they are not formed where the norms can be had without.
        """
        request = self._request("gradient_norms", (x, y, sample_weight), training, (), loss)
        self._binding.survey(request.data[0])
        return by_example.norms(request, self._traces)

    def predict_gradients(
        self,
        data: Any,
        y: Any = None,
        at: Any = (),
        batch_size: int | None = 32,
        *,
        sample_weight: Any = None,
        loss: Any = None,
        steps: int | None = None,
        verbose: int | str = "auto",
    ) -> Gradients:
        """Like `predict`, for the gradients at the inputs and at sites. It changes nothing.

        The layers run in inference mode. Each row's gradient is that of its own loss, as if it were
        a batch of one, so the result does not depend on `batch_size`.

        Args:
            data: Anything that `fit` takes as `x`: arrays, a dataset, a loader or a generator.
            y: The labels, unless `data` yields them.
            at: The sites whose gradients and activations to report.
            batch_size: The rows in a batch of arrays.
            sample_weight: The labels' weights, unless `data` yields them.
            loss: As for `gradients`.
            steps: The number of batches to take, if not all.
            verbose: 0 for no progress bar, 1 for one, 2 for a single line.

        Returns:
            `Gradients` whose `inputs`, `at`, `activations` and `output` are NumPy arrays.
        """

        def request_for(batch: run.Data) -> run.Request:
            return self._request("predict_gradients", batch, False, at, loss)

        adapter = private.data_adapter(data, y, sample_weight, batch_size, steps)
        return predicting.predict(request_for, self._traces, adapter, steps=steps, verbose=verbose)

    @backend.compiler.plain
    def apply_gradients(self, grads: Gradients | Sequence[Any]) -> None:
        """Runs `on_weight_gradients`, the optimizer and `on_update`.

        Args:
            grads: `Gradients`, or a list aligned with `trainable_weights`.
        """
        is_from_pass = getattr(grads, "_model", None) is not None
        self._apply(gradients.unwrap(grads, self), is_from_pass=is_from_pass)
        backend.autodiff.commit(getattr(grads, "_changes", []))

    def _apply(self, pending: Pending, *, is_from_pass: bool) -> None:
        if backend.replicas.distributed():
            backend.replicas.check(self, self._state_by_owner())
        bypass.forget(self)
        applying.apply(self._binding, self._traces, pending, is_from_pass=is_from_pass)
        if self._applied is not None:
            self._applied.append(pending.loss)

    def _request(
        self, method: str, data: run.Data, training: bool, at: Any, loss: Any
    ) -> run.Request:
        if self._applied is not None and self.micro_batches > 1:
            raise ValueError(
                f"Model '{self.name}' has `micro_batches={self.micro_batches}`, but its own step "
                f"calls `{method}`, which takes its rows whole. Leave out `micro_batches`, and "
                "split the batch in the step and add up the `Gradients`."
            )
        check_flags(training=training)
        self._note_trace()
        return run.Request.of(self._binding, data, training, at, loss)

    # The forward pass

    def _forward(self, x: Nested, training: bool) -> Nested:
        """Calls the model as stock `fit` would, for the observer that is at work."""
        inner = self.wrapped if self._only_wraps else self
        options = {"training": training} if private.takes_training(inner) else {}
        # One layer call less is a twentieth of a small model's step where nothing is compiled.
        skips = self._is_transparent and not private.symbolic() and recorder.current() is not None
        return (inner if skips else self)(x, **options)

    def _observed(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        """Wraps `call`, which every way of running the model goes through."""

        @backend.compiler.plain
        @functools.wraps(call)
        def observed(*args: Any, **kwargs: Any) -> Nested:
            observer, binding = interception.current(), self._binding
            if observer is not None and observer.model is self:
                with interception.calling(self):
                    return interception.at_output(call(*args, **kwargs))
            is_attached = binding.attachment in interception.guests_of(self)
            is_due = binding.plan is not None or not private.symbolic()
            if not binding.hooks or not is_due or is_attached:
                bypass.forget(self)
                return call(*args, **kwargs)
            training = bool(kwargs.get("training"))
            is_inner = bypass.is_inside_another(self)
            self._check_direct_call(observer, training and not is_inner)
            x = args[0] if args else next(iter(kwargs.values()))
            if observer is not None and recorder.current() is None:  # Another model's survey.
                return call(*args, **kwargs)
            if is_inner and args and not self.trainable_weights:
                # Only a gradient that goes on below a frozen model misses its hooks.
                args, is_inner = (bypass.refusing(self, x), *args[1:]), False
            if (plan := binding.bind(x)).forward:
                self._note_trace()
                route = Route(plan, training=training, recording=False)
                with recorder.Recorder(route, parts.alone(x)).observing():
                    output = observed(*args, **kwargs)
            else:
                output = call(*args, **kwargs)
            if is_inner:
                return bypass.refusing(self, output)
            is_open = not self._is_in_step and backend.autodiff.may_differentiate(training)
            return bypass.noting(self, output) if is_open else output

        return observed

    @property
    def _is_in_step(self) -> bool:
        """Whether one of Keras's functions of this model is running, or is being prepared."""
        return self._binding.is_in_step or getattr(steps.current(), "model", None) is self

    def _note_trace(self) -> None:
        """Keras's functions are made anew for new hooks. Those of a user have to be told."""
        may_be_nested = self._has_own_step and not backend.compiler.freezes_variables
        if may_be_nested or not self._is_in_step:
            versions.note(self)

    def _check_direct_call(self, observer: interception.Observer | None, training: bool) -> None:
        hooks = self._binding.hooks
        names = [hook.name for hook in hooks]
        if observer is not None and observer.recording:
            raise ValueError(
                f"Model '{self.name}' is a layer of '{observer.model.name}', whose step would skip "
                f"its hooks {names}. Give the hooks to the outer model, or chain the two with "
                "`record` and `backward`."
            )
        skips_hooks = any(map(bypass.needs_a_step, hooks))
        is_meant = interception.state().paused or bypass.is_guarding()
        if training and skips_hooks and not is_meant and not private.symbolic():
            warnings.warn(
                f"Model '{self.name}' is called with `training=True` outside its own step, where "
                f"its hooks {names} see no gradient. To train through them, use `fit` or `record`, "
                "or make the call under `with kx.attach(model):`.",
                stacklevel=2,
            )

    @property
    def losses(self) -> Tensors:
        active = recorder.current()
        if active is None or active.model is not self:
            return super().losses
        route, part, added = active.route, active.phase.part, private.stateless_scope().losses
        if not route.has_weight_penalties:
            losses = list(added)
        elif part.replicas == 1 and part.counts is None:
            losses = super().losses
        else:  # Replicas share their layers, and each layer's note of which losses are its own.
            losses = [*added, *private.weight_penalties(self)]
        return gates.of_penalties(route, part, losses, added) if losses else losses

    # Keras's loops

    @functools.wraps(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        options = inspect.signature(super().compile).bind(*args, **kwargs).arguments
        jit_request = False if options.get("run_eagerly") else options.get("jit_compile", "auto")
        if not loops.may_jit(self, self._binding.hooks, demanded=jit_request is True):
            options["jit_compile"] = False
        backend.replicas.check(self, {})
        with backend.replicas.scope_of(self):
            super().compile(**options)
        self._binding.network.jit_request = jit_request
        self._meet_hooks()
        self._binding.forget_shapes()
        self._traces.clear()

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        if not self.compiled and getattr(self.wrapped, "compiled", False):
            raise ValueError(
                f"Model '{self.wrapped.name}' was compiled before it was wrapped, and its "
                "optimizer, loss and metrics are not carried over. Call `compile` on the wrapper."
            )
        binding = self._binding
        options = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        found = submodels.bindings(self) if self._has_own_step else [("", binding)]
        participants = [*binding.hooks, *loops.host_users(self, ())]
        if participants or found[1:]:
            own = [submodels.Callbacks(*pair) for pair in found[1:]]
            own += [callback for part in participants for callback in part.callbacks()]
            with_callbacks(options, own, functools.partial(submodels.is_quiet, found))
        self._announce_class_weight(options)
        try:
            with contextlib.ExitStack() as stack:
                for part in dict.fromkeys([*self._all_hooks(), *participants]):
                    stack.enter_context(part.around_fit(self, options))
                stack.enter_context(private.swapped(binding, is_fitting=True, phase="train"))
                history = super().fit(**options)
            binding.warn_of_uncalled()
            return history
        finally:
            for part in self._host_users():
                part._on_fit_exit()
            if (hooks := self.__dict__.pop("_next_hooks", None)) is not None:
                self.hooks = hooks

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 or "class_weight" in kwargs:
            given = inspect.signature(super().train_on_batch).bind(x, y, *args, **kwargs)
            self._announce_class_weight(given.arguments)
        with private.swapped(self._binding, phase="train"):
            logs = super().train_on_batch(x, y, *args, **kwargs)
        self._warn_of_skips()
        return logs

    def _announce_class_weight(self, options: dict[str, Any]) -> None:
        for part in self._host_users() if options.get("class_weight") is not None else ():
            part._on_class_weight(options.get("y"))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with private.swapped(self._binding, phase="test"):
            return super().evaluate(*args, **kwargs)

    def _before_steps(self, iterator: Any, batch: Nested, build: Callable[[Any], None]) -> None:
        binding = self._binding
        phase = binding.logs.phase = binding.phase
        if phase in binding.prepared:
            return
        backend.replicas.check(self, self._state_by_owner())
        self._settle_jit()
        batch = self._first_batch(iterator) if batch is None else batch
        if batch is None:
            return
        x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
        if self._is_callable and not self._binds(x, y):
            return
        if phase == "train" and (self._is_callable or all(layer.built for layer in self.layers)):
            binding.build_optimizer()
        build = build if self._is_callable else lambda _: None
        if any(overrides(hook, "on_example_norms") for hook in binding.hooks):
            # Their passes take one weight for a row of many positions. Keras's build does not.
            build = private.without_sample_weights(self)(build)
        with backend.replicas.scope_of(self), steps.running(self, phase):
            self._build_steps(batch, build, training=phase == "train")
        binding.prepared.add(phase)

    def _binds(self, x: Nested, y: Nested) -> bool:
        """False if the model needs real values, which only its first eager step is going to get."""
        try:
            self._binding.bind(x, y)
        except Exception:
            if not (self.run_eagerly and tensors.is_symbolic(x)):
                raise
        return self._binding.plan is not None and all(
            hook.built or hook.needs_labels for hook in self.hooks
        )

    def _settle_jit(self) -> None:
        """Hooks may have come since `compile`, and `predict` needs no `compile` at all."""
        self._meet_hooks()
        demanded = self._binding.network.jit_request is True
        if not loops.may_jit(self, self._all_hooks(), demanded=demanded):
            self.jit_compile = False

    def _meet_hooks(self) -> None:
        for hook in self._all_hooks() if self._has_own_step else ():
            hook._settings.steppers.add(self)

    def _all_hooks(self) -> list[GradientHook]:
        return [hook for _, binding in submodels.bindings(self) for hook in binding.hooks]

    def _host_users(self) -> list[Participant]:
        return loops.host_users(self, self._all_hooks())

    def make_train_function(self, force: bool = False) -> None:
        self._make("train", force)

    def make_test_function(self, force: bool = False) -> None:
        self._make("test", force)

    def make_predict_function(self, force: bool = False) -> None:
        self._make("predict", force)

    def _make(self, phase: str, force: bool) -> None:
        name, binding = f"{phase}_function", self._binding
        paused = interception.state().paused
        is_stale = fitting.is_stale(self, phase) or binding.paused.get(phase) != paused
        if getattr(self, name) is not None and not force and not is_stale:
            return
        binding.paused[phase] = paused
        self._settle_jit()
        if force:
            binding.prepared.discard(phase)
        # JAX would find its old trace of a bound method, whatever has changed since.
        step: Any = functools.partial(getattr(self, f"{phase}_step"))
        if phase == "train" and self._has_own_step:
            step = steps.announced(self, phase, bypass.guarded(self, lambda: binding.plan, step))
        with private.swapped(self, **{f"{phase}_step": step}):
            getattr(super(), f"make_{name}")(force=True)
        uses_host = bool(self._host_users())
        function = backend.training.guard(self, getattr(self, name), uses_host=uses_host)

        def in_phase(*args: Any) -> Any:
            binding.logs.__dict__["phase"] = phase
            outer, binding.is_in_step = binding.is_in_step, True
            try:
                with private.swapped(self, _applied=[] if phase == "train" else None):
                    return function(*args)
            finally:
                binding.is_in_step = outer

        setattr(self, name, in_phase)

    # State

    @property
    def weights(self) -> list[keras.Variable]:
        return _distinct(super().weights + self._hook_state("weights"))

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        return self._trained(super().weights)

    @property
    def non_trainable_weights(self) -> list[keras.Variable]:
        trained = set(map(id, self.trainable_weights))
        return [weight for weight in self.weights if id(weight) not in trained]

    @property
    def variables(self) -> list[keras.Variable]:
        step = [self._binding.network.counter] if "_binding" in vars(self) else []
        found = super().variables + self._hook_state("variables") + step
        return _distinct(found + self._borrowed_variables())

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        return self._trained(super().variables)

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        trained = set(map(id, self.trainable_variables))
        return [variable for variable in self.variables if id(variable) not in trained]

    @property
    def metrics(self) -> list[keras.Metric]:
        logs = self._binding.logs
        return super().metrics + ([logs] if logs.groups else [])

    def _hook_state(self, kind: str) -> list[keras.Variable]:
        hooks = self._binding.hooks if "_binding" in vars(self) else ()
        return [variable for hook in hooks for variable in getattr(hook, kind)]

    def _learned(self) -> list[keras.Variable]:
        hooks = self._binding.hooks if "_binding" in vars(self) else ()
        return [weight for hook in hooks for weight in learned_by(hook)]

    def _trained(self, variables: list[keras.Variable]) -> list[keras.Variable]:
        """The trainable ones among Keras's list of the layers' `variables`, and the hooks' own."""
        if not self.trainable:
            return []
        layers = private.sublayers(self, recursive=True)
        if inner := [layer for layer in layers if isinstance(layer, ExtGradModel) and layer.hooks]:
            # Those list the state of their hooks, which is no layer's.
            own = [v for layer in (self, *layers) for v in private.own_variables(layer)]
            known = set(map(id, own + [weight for model in inner for weight in model._learned()]))
            variables = [variable for variable in variables if id(variable) in known]
        return _distinct(
            [variable for variable in variables if variable.trainable] + self._learned()
        )

    @property
    def _is_transparent(self) -> bool:
        return super()._is_transparent and not any(w.regularizer for w in self._learned())

    def _state_by_owner(self) -> dict[str, list[keras.Variable]]:
        """The variables that steps assign. Settings are only read, and may be anywhere."""
        binding = self._binding
        return {
            **{f"Hook '{h.name}'": h.weights + private.seed_states(h) for h in binding.hooks},
            "The model": [*self.weights, *private.seed_states(self), binding.network.counter],
            "The optimizer": getattr(getattr(self, "optimizer", None), "variables", []),
            "A metric": [v for metric in super().metrics for v in metric.variables],
        }

    # Saving

    @functools.wraps(keras.Model.save)
    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        with saving.writing(filepath):
            return super().save(filepath, *args, **kwargs)

    @functools.wraps(keras.Model.save_weights)
    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        with saving.writing(filepath):
            return super().save_weights(filepath, *args, **kwargs)

    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, Any]:
        """As `keras.Model.get_state_tree`, with the state of the hooks."""
        saving.settle_optimizer(self._binding)
        return state_trees.get(self, value_format)

    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        """As `keras.Model.set_state_tree`, but it raises for an entry that has no variable."""
        state_trees.load(self, state_tree)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Exports for inference, as `keras.Model.export`. The result does not need this package."""
        binding = self._binding
        for part in loops.host_users(self, binding.hooks):
            if not isinstance(part, GradientHook) or overrides(part, "on_activation"):
                way_out = "`model.wrapped`" if isinstance(part, GradientHook) else "the layers"
                raise ValueError(
                    f"Model '{self.name}' cannot be exported: '{part.name}' runs Python code in "
                    f"the forward pass. Export {way_out} without it to serve the local part."
                )
        if self._only_wraps and not any(overrides(h, "on_activation") for h in binding.hooks):
            return self.wrapped.export(filepath, *args, **kwargs)
        if binding.inputs is not None and len(args) < 3:
            kwargs.setdefault("input_signature", [tensors.for_any_batch(binding.inputs)])
        return super().export(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return saving.get_config(self._binding, self._arguments)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ExtGradModel":
        if not custom_objects:  # A new scope would hide the one that `load_model` has opened.
            return saving.from_config(cls, config)
        with keras.saving.custom_object_scope(custom_objects):
            return saving.from_config(cls, config)

    def get_build_config(self) -> dict[str, Any] | None:
        return saving.get_specs(self._binding) or super().get_build_config()

    def build_from_config(self, config: dict[str, Any]) -> None:
        if "inputs" in config:
            saving.build_from_specs(self._binding, config)
        else:
            super().build_from_config(config)

    def get_compile_config(self) -> dict[str, Any]:
        # Keras saves what "auto" came to, which may not suit the backend that loads the file.
        config = private.portable(super().get_compile_config())
        return config and {**config, "jit_compile": self._binding.network.jit_request}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if redefines(self, "compile", ExtGradModel):
            return super().compile_from_config(config)
        self.compile(**keras.saving.deserialize_keras_object(config))
        saving.migrate_whole_batch(self._binding)
        if self.built:
            self._binding.build_optimizer()


def _distinct(variables: list[keras.Variable]) -> list[keras.Variable]:
    return list({id(variable): variable for variable in variables}.values())


def _logs(logs: dict[str, Tensor], loss: Tensor) -> dict[str, Tensor]:
    """A step that knows of no loss reports none, instead of zero."""
    return logs if loss is not None else {key: v for key, v in logs.items() if key != "loss"}
