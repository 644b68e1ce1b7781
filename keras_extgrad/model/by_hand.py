"""The passes of a step, as calls of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend
from keras_extgrad.batch import replicas
from keras_extgrad.core import interception
from keras_extgrad.core.plan import Plan
from keras_extgrad.model import by_example, gradients, predicting, reading, run, tasks
from keras_extgrad.model.gradients import Gradients
from keras_extgrad.model.run import Data
from keras_extgrad.model.step import Stepping
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.arguments import check_flags
from keras_extgrad.values.types import Nested, Tensor


class ByHand(Stepping):
    """The methods that give gradients to their caller."""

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
        data, to_raw = self._preprocessed((x, y, sample_weight))
        plan, data = self._prepare("record", data, training, at, loss)
        for hook in plan.example_hooks:
            raise ValueError(
                f"Hook '{hook.name}' weighs each example's gradient, which `record` cannot find. "
                "Use `gradients`, which takes a `loss`, or make the call under `kx.paused()`."
            )
        found = run.record(
            plan, data, self._runtime.traces, recompute=recompute or snapshot, copy=snapshot
        )
        found._to_raw = to_raw
        return found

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
        data, to_raw = self._preprocessed((x, y, sample_weight))
        plan, data = self._prepare("gradients", data, training, at, loss)
        weights, chosen = gradients.choice(weights, self)
        plan = plan.but(create_graph=True) if create_graph else plan
        options = {"per_loss": per_loss, "weights": weights}
        if per_example or (plan.example_hooks and weights):
            self._hookset.survey(data[0])
            found = by_example.gradients(
                plan, data, self._runtime.traces, each=per_example, **options
            )
        else:
            found = run.gradients(plan, data, self._runtime.traces, **options)
        for one in found.values() if isinstance(found, dict) else [found]:
            one.inputs = one.inputs if to_raw is None else to_raw(one.inputs)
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
        verbose: int | str = "auto",
    ) -> Any:
        """The norm of each example's gradient, over all trainable weights. It changes nothing.

        Those are the gradients of `gradients(per_example=True)`, which takes the same arguments,
        but they are not formed where the norms can be had without. `x` may also be a dataset, a
        loader or a generator. The result is then a NumPy array, and `verbose` is as for `predict`.
        """

        def norms(batch: Data) -> Tensor:
            plan, data = self._prepare(
                "gradient_norms", self._preprocessed(batch)[0], training, (), loss
            )
            self._hookset.survey(data[0])
            return by_example.norms(plan, data, self._runtime.traces)

        if not reading.is_dataset(x):
            return norms((x, y, sample_weight))
        batches = reading.batches(x, y, sample_weight, verbose=verbose)
        return np.concatenate(
            [tensors.to_numpy(norms(batch)) for batch in batches] or [np.zeros(0)]
        )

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

        def prepare(batch: Data) -> tuple[Plan, Data]:
            return self._prepare("predict_gradients", batch, False, at, loss)

        if (task := self._task) is not None:
            data, y, sample_weight = (
                tasks.raw_dataset((data, y, sample_weight), batch_size),
                None,
                None,
            )
        batches = reading.batches(data, y, sample_weight, batch_size, steps=steps, verbose=verbose)
        return predicting.predict(prepare, self._runtime.traces, batches, task)

    def _preprocessed(self, data: Data) -> tuple[Data, Callable[[Nested], Nested] | None]:
        """`tasks.differentiate`, unless this is inside a step or a pass, which has no raw data."""
        is_inside = self._is_in_step or getattr(interception.current(), "model", None) is self
        return (
            (data, None)
            if self._task is None or is_inside
            else tasks.differentiate(self._task, data)
        )

    def _prepare(
        self, method: str, data: Data, training: bool, at: Any, loss: Any
    ) -> tuple[Plan, Data]:
        """The plan for a call of `method`, and its data as tensors."""
        if self._runtime.applied is not None and self._micro_batches > 1:
            raise ValueError(
                f"Model '{self.name}' has `micro_batches={self._micro_batches}`, but its own step "
                f"calls `{method}`, which takes its rows whole. Leave out `micro_batches`, and "
                "split the batch in the step and add up the `Gradients`."
            )
        check_flags(training=training)
        if not (loss is None or isinstance(loss, str) or callable(loss)) or isinstance(loss, type):
            raise TypeError(
                f"`loss` must be a function `loss(y, output)`, a `keras.Loss` or the name of one, "
                f"but is {loss!r}. For several outputs, add up their losses in one function."
            )
        replicas.check_inside(self)
        self._note_trace()
        hookset, is_double = self._hookset, self.compute_dtype == "float64"
        floatx = "float64" if is_double else tensors.floatx_for(self.trainable_weights)
        pairs = zip(data, (hookset.inputs, None, None), strict=True)
        given = [tensors.as_batch(*pair, floatx=floatx) for pair in pairs]
        x, y, sample_weight = structure.map_tensors(backend.values.here, given)
        plan = hookset.plan_for(x, y).but(
            by_hand=True,
            training=bool(training),
            paused=interception.state().paused,
            watched=hookset.watched(at, x),
            loss=loss,
        )
        return plan, (x, y, sample_weight)
