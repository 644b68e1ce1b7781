"""Every private Keras name that the package relies on.

`tests/compat/test_keras.py` uses each on the installed Keras.
"""

import collections
import contextlib
import contextvars
import copy
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src import backend as _backend
from keras.src.activations import activations as _activations
from keras.src.backend.common import global_state, symbolic_scope, tensor_attributes
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.losses import loss as _loss
from keras.src.losses import losses as _losses
from keras.src.models import functional as _functional_models
from keras.src.ops import nn as _nn_operations
from keras.src.saving import serialization_lib
from keras.src.trainers import data_adapters
from keras.src.utils import naming, python_utils

try:
    from keras.src.backend.common.autocast_scope import AutocastScope, get_autocast_scope
except ImportError:  # Before Keras 3.16.
    from keras.src.backend.common.variables import AutocastScope, get_autocast_scope

get_attribute = tensor_attributes.get_tensor_attr
set_attribute = tensor_attributes.set_tensor_attr
compute_output_spec = _backend.compute_output_spec
data_adapter = data_adapters.get_data_adapter
default_method = python_utils.default  # Keras then builds a layer by calling it.
LossFunctionWrapper = _losses.LossFunctionWrapper
reduce_loss = _loss.reduce_weighted_values
seed_dtype = getattr(_backend.random, "seed_dtype", None) or _backend.random_seed_dtype
sharing_objects = serialization_lib.ObjectSharingScope
stateless_scope = get_stateless_scope
symbolic = symbolic_scope.get_symbolic_scope
SymbolicScope = symbolic_scope.SymbolicScope

# The modules that softmax, sigmoid, convolutions and `keras.remat` end in. Keras 3.16 moved them.
nn = getattr(_backend, "ops", _backend).nn
rematerializer = _backend.ops if hasattr(_backend, "ops") else _backend.core


# Attributes that Keras changes as it runs, and on which no result depends.
BOOKKEEPING = frozenset(
    {"_called", "_initial_epoch", "_jax_state_synced", "_value", "training"}
    | {"stop_training", "stop_evaluating", "stop_predicting"}
    | {"train_function", "test_function", "predict_function"}
)

# How the attributes start in which Keras, PyTorch and TensorFlow keep a layer's tensors.
TENSOR_BOOKKEEPING = tuple(
    f"_{name}" for name in ("buffers", "jax", "losses", "parameters", "self")
)

MASK = "_keras_mask"

# Its `static_call` is behind `activations.relu` and the `ReLU` layer.
ReluActivation = _activations.ReLU
# What `ops.hard_sigmoid` and `ops.hard_silu` leave in a functional model.
HardSigmoid, HardSilu = _nn_operations.HardSigmoid, _nn_operations.HardSilu


def with_shared_tables(state: Any) -> Any:
    """A stand-in for Keras's global state, with tables of tensor attributes that threads share.

    A JAX tracer takes no attributes, so Keras keeps them by its id, in tables of each thread's own.
    When another thread collects the tracer, the entry stays, and the next tensor with that id gets
    its mask or logits. Shared tables have no such leftovers.
    """
    tables: dict[str, dict[int, Any]] = collections.defaultdict(dict)

    def table(name: str, *_: Any, **__: Any) -> dict[int, Any]:
        # Any thread may be in the middle of a trace when the tables change, and needs its masks.
        if own := state.get_global_attribute(name):
            tables[name].update(own)
            own.clear()
        return tables[name]

    return types.SimpleNamespace(get_global_attribute=table)


def get_mask(tensor: Any) -> Any:
    return get_attribute(tensor, MASK)


def set_mask(tensor: Any, mask: Any) -> None:
    set_attribute(tensor, MASK, mask)


def get_logits(tensor: Any) -> Any:
    return getattr(tensor, "_keras_logits", None)


def set_logits(tensor: Any, logits: Any) -> None:
    set_attribute(tensor, "_keras_logits", logits)


# A variable's own variable or array of the backend: not autocast, and blind to stateless scopes.
stored_value: Callable[[keras.Variable], Any] = operator.attrgetter("_value")


def stored_values(weights: list[Any]) -> list[Any]:
    """`stored_value` of each Keras variable, in a form that `torch.compile` can trace.

    The backend's own variables pass as they are.
    """
    return [w._value if isinstance(w, keras.Variable) else w for w in weights]


def same_autocast() -> contextlib.AbstractContextManager[Any]:
    """A context in which variables will be cast as they are in the layer call in progress."""
    return AutocastScope(getattr(get_autocast_scope(), "dtype", None))


def name_stem(layer: keras.Layer) -> str:
    """What Keras adds a number to, to name a layer like this one."""
    return naming.to_snake_case(type(layer).__name__)


def sublayers(layer: keras.Layer, *, recursive: bool = False) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=recursive)


def is_stock(code: object) -> bool:
    """Whether it is a layer, loss or operation of Keras, less those that wrap a foreign model."""
    packages = "activations", "layers", "losses", "models", "ops", "regularizers"
    homes = tuple(f"keras.src.{package}." for package in packages)
    return str(getattr(code, "__module__", None)).startswith(homes)


def functional(layer: Any) -> Any:
    """The functional model that `layer` is, or that a Sequential model has made, or `None`."""
    if isinstance(layer, keras.Sequential):
        return layer._functional
    return layer if isinstance(layer, keras.Model) and isinstance(layer, keras.Function) else None


def nodes(graph: keras.Function) -> list[Any]:
    """A functional model's calls of layers and operations, in the order in which it makes them."""
    levels = sorted(graph._nodes_by_depth.items(), key=lambda level: -level[0])
    return [node for _, level in levels for node in level if not node.is_input]


def written_order(calls: list[Any]) -> list[int]:
    """For some nodes of one operation, the place of each among them as they were written."""
    written = sorted(calls, key=calls[0].operation._inbound_nodes.index)
    return [written.index(call) for call in calls]


ATTENTION = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)


def softmax_of(attention: keras.Layer) -> keras.Layer | None:
    """The sublayer that gives the probabilities, once `attention` is built."""
    return getattr(attention, "_softmax", None)


def uses_flash(attention: keras.Layer) -> bool:
    return bool(attention._flash_attention)


def with_attention_scores(
    compute: Callable[..., Any], is_due: Callable[[keras.Layer], bool]
) -> Callable[..., Any]:
    """Wraps `_compute_attention`, so that it forms the probabilities whenever `is_due(layer)`."""
    signature = inspect.signature(compute)

    @functools.wraps(compute)
    def wrapper(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(layer, *args, **kwargs)
        is_asked = getattr(layer, "_return_attention_scores", False)
        if bound.arguments.get("return_attention_scores", is_asked) or not is_due(layer):
            return compute(layer, *args, **kwargs)
        if "return_attention_scores" in signature.parameters:
            bound.arguments["return_attention_scores"] = True
            return compute(*bound.args, **bound.kwargs)
        with swapped(layer, _return_attention_scores=True):
            return compute(*bound.args, **bound.kwargs)

    return wrapper


def standardize_inputs(graph: keras.Function, inputs: Any) -> list[Any]:
    """A tensor for each input of a functional model, checked and converted as in its own call."""
    return graph._standardize_inputs(inputs)


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    return [seeds.state for part in layer._flatten_layers() for seeds in part._seed_generators]


def is_seed_state(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that `layer` holds itself, and not through a sublayer."""
    return layer._trainable_variables + layer._non_trainable_variables


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """Those of them that were made to be trained, whether or not they are frozen now."""
    return layer._trainable_variables


def is_initialized(layer: keras.Layer) -> bool:
    """Whether `keras.Layer.__init__` has run."""
    return "_parent_path" in vars(layer)


def forget_place(layer: keras.Layer) -> None:
    """Lets `layer` make its variables in the next name scope, and not in that of its loading."""
    if is_initialized(layer):
        layer._parent_path = None


def set_path(variable: keras.Variable, path: str) -> None:
    variable._path = path


def own_metrics(layer: keras.Layer) -> list[keras.Metric]:
    return list(layer._metrics)


def as_in_graph(operation: Any, training: bool | None) -> Callable[..., Any]:
    """`operation` as a functional model calls it.

    Before Keras 3.16, a graph records `training=False` for its layers and overrides it in a call.
    """
    wrap = getattr(_functional_models, "operation_fn", None)
    return operation if wrap is None else wrap(operation, training=training)


def rematerializes(layer: keras.Layer) -> bool:
    return bool(layer._remat_mode)


takes_training: Callable[[keras.Layer], bool] = operator.attrgetter("_call_has_training_arg")


def pass_inputs_through(layer: keras.Layer) -> None:
    """Stops `layer` from converting and casting its arguments, as a functional model does."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def adds_nothing(layer: keras.Layer) -> bool:
    """Whether a layer that hands its inputs to a sublayer has nothing else for Keras to run."""
    losses = layer._losses or layer._loss_ids or layer._losses_override
    parts = layer._layers[1:] or layer._trainable_variables
    if losses or parts or layer.activity_regularizer or layer.input_spec:
        return False
    return layer._called and type(layer).__call__ is keras.Layer.__call__


def weight_penalties(model: keras.Model) -> list[Any]:
    return model._get_regularization_losses()


def forget_losses(layer: keras.Layer, losses: list[Any]) -> None:
    """Layers know their losses by `id`, which a new tensor can take over once these are freed."""
    for part in layer._flatten_layers() if losses else ():
        part._loss_ids.difference_update(map(id, losses))


def clear_losses(model: keras.Model) -> None:
    """Empties the losses of the scope in progress, and makes all layers forget their `id`s."""
    stateless_scope().losses.clear()
    model._clear_losses()


def owners_of(losses: list[Any], model: keras.Model) -> list[keras.Layer]:
    """The layer that has given each of `losses` to `add_loss`, or else `model`."""
    layers = model._flatten_layers() if losses else ()
    owners = {key: layer for layer in layers for key in layer._loss_ids}
    return [owners.get(id(loss), model) for loss in losses]


def call_in_progress() -> tuple[keras.Layer | None, bool]:
    """The outermost layer that is being called, and whether it runs in training mode."""
    context = global_state.get_global_attribute("current_call_ctx")
    return getattr(context, "entry_layer", None), getattr(context, "training", None) is True


def set_trainable(layer: keras.Layer, variables: list[keras.Variable], value: bool) -> None:
    """Sets the flag of `layer` alone, and of those of `variables` that were made trainable."""
    layer._trainable = value
    for variable in layer._trainable_variables:
        if any(variable is other for other in variables):
            variable.trainable = value


def take_losses(layer: keras.Layer) -> list[Any]:
    """Takes away what `layer` and its sublayers have given to `add_loss`."""
    losses = [loss for part in layer._flatten_layers() for loss in part._get_own_losses()]
    if losses:
        layer._clear_losses()
    return losses


def reduce_penalty(model: keras.Model, penalty: Any) -> Any:
    return model._aggregate_additional_loss(penalty)


def compute_loss(model: keras.Model, *args: Any, training: bool) -> Any:
    """Calls `compute_loss`, which may be an override that has no `training` argument."""
    return model._compute_loss(*args, training=training)


compiled_loss: Callable[[keras.Model], Any] = operator.attrgetter("_compile_loss")
loss_tracker: Callable[[keras.Model], keras.Metric] = operator.attrgetter("_loss_tracker")


def given_loss(model: keras.Model) -> Any:
    """The `loss` that `compile` was given. Assigning `model.loss` later does not change it."""
    return getattr(getattr(model, "_compile_loss", None), "_user_loss", None)


def given_loss_weights(model: keras.Model) -> Any:
    return getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)


def loss_options(loss: keras.Loss) -> dict[str, Any]:
    """What a loss gives its function, such as `from_logits`. Not all have those as attributes."""
    return getattr(loss, "_fn_kwargs", {})


def loss_paths(compiled: Any) -> list[tuple[Any, ...]]:
    """Where in the model's output each loss of `loss_terms` finds its tensor."""
    return [tuple(term.path) for term in compiled._flat_losses]


def output_losses(model: keras.Model) -> list[keras.metrics.Mean]:
    """The running mean of each output's loss. There are none for a single output."""
    return getattr(compiled_loss(model), "metrics", [])


def compiled_metrics(model: keras.Model) -> Any:
    return getattr(model, "_compile_metrics", None)


def metric_lists(compiled: Any, y: Any, output: Any) -> list[Any]:
    """Each output's lists of compiled metrics, which are built for these if they are not yet."""
    if not compiled.built:
        compiled.build(y, output)
    return [one for one in (*compiled._flat_metrics, *compiled._flat_weighted_metrics) if one]


def values_of_mean(metric: keras.Metric, y: Any, output: Any) -> Any:
    """What `metric` would average, if it is Keras's mean of a function, and otherwise `None`."""
    if type(metric).update_state is not keras.metrics.MeanMetricWrapper.update_state:
        return None
    return metric._fn(y, output, **metric._fn_kwargs)


def loss_terms(compiled: Any) -> list[tuple[str, Any, float | None]]:
    """The name, function and weight of each output's loss."""
    return list(map(operator.attrgetter("name", "loss", "loss_weights"), compiled._flat_losses))


def portable(config: Any) -> Any:
    """`config` with public optimizers in place of the PyTorch backend's, which run only there."""
    if isinstance(config, list | tuple):
        return type(config)(map(portable, config))
    if not isinstance(config, dict):
        return config
    config = {key: portable(value) for key, value in config.items()}
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers"):
        config.update(module="keras.optimizers", registered_name=None)
    return config


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables


def rebuild(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    """Builds `optimizer` anew for `weights`. The slots of those that it had keep their values."""
    values = [variable.value for variable in optimizer.variables]
    # Keras does not record which weight a slot is of, but the same build makes the same slots.
    old = dict(zip(_slots(optimizer, optimizer._trainable_variables), values, strict=True))
    for key, variable in zip(_slots(optimizer, weights), optimizer.variables, strict=True):
        if key in old:
            variable.assign(old[key])


def _slots(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> list[Any]:
    """Builds `optimizer` anew, and tells each of its variables by its purpose and its weight."""
    keys: dict[int, Any] = {}

    def add(
        part: Any, reference_variable: Any, name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        add_slot = type(part).add_variable_from_reference
        slot = add_slot(part, reference_variable, name, *args, **kwargs)
        keys[id(slot)] = id(reference_variable), name
        return slot

    parts = [optimizer, getattr(optimizer, "inner_optimizer", optimizer), *workers(optimizer)]
    with contextlib.ExitStack() as stack:
        for part in {id(part): part for part in parts}.values():
            for variable in part._variables[:]:
                if variable is not part._iterations and variable is not part._learning_rate:
                    part._tracker.untrack(variable)
            part.built, part._trainable_variables_indices = False, {}
            stack.enter_context(
                swapped(part, add_variable_from_reference=functools.partial(add, part))
            )
        optimizer.build(list(weights))
    found = [keys.get(id(variable), variable.path) for variable in optimizer.variables]
    return [(key, found[:place].count(key)) for place, key in enumerate(found)]


def step_counter(optimizer: keras.Optimizer) -> keras.Variable:
    """The number of batches that `optimizer` has applied or accumulated."""
    return getattr(optimizer, "inner_optimizer", optimizer)._iterations


def has_unbuilt_parts(model: Any) -> bool:
    parts = (*model._flatten_layers(), model._compile_loss, model._compile_metrics)
    return not all(part.built for part in parts if part is not None)


def take_initial_epoch(model: keras.Model) -> int:
    """The epoch from which `BackupAndRestore` has told the model to go on."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch or 0


def dataset_spec(iterator: Any) -> Any:
    return iterator._distributed_dataset.element_spec


@contextlib.contextmanager
def swapped(target: Any, **values: Any) -> Iterator[None]:
    """Replaces instance attributes for a while, unseen by Keras's tracking.

    Raises:
        AttributeError: If `target` has no such attribute. Nothing would read the new value.
    """
    attributes, before = vars(target), {}
    for name in values:
        if name in attributes:
            before[name] = attributes[name]
        elif not hasattr(target, name):
            raise AttributeError(
                f"{type(target).__name__} has no attribute '{name}' to swap.", name=name, obj=target
            )
    token = _swaps.set((*_swaps.get(), (attributes, before, values)))
    attributes.update(values)
    try:
        yield
    finally:
        _swaps.reset(token)
        _put_back(attributes, before, values)


_swaps: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("swaps", default=())


def _put_back(attributes: dict[str, Any], before: dict[str, Any], values: dict[str, Any]) -> None:
    for name in values:
        del attributes[name]
    attributes.update(before)


@contextlib.contextmanager
def unswapped() -> Iterator[None]:
    """Undoes this thread's swaps while it lets another thread use the same objects."""
    swaps = _swaps.get()
    for swap in reversed(swaps):
        _put_back(*swap)
    try:
        yield
    finally:
        for attributes, _, values in swaps:
            attributes.update(values)


def read_by(
    variable: keras.Variable, function: Callable[[Any], Any]
) -> contextlib.AbstractContextManager[None]:
    """A context in which each reading of `variable` gives what `function` makes of its value."""
    return swapped(variable, _maybe_autocast=function)


def replaced_loss_terms(
    compiled: Any, functions: list[Callable[..., Any]], *, metrics: bool
) -> contextlib.AbstractContextManager[None]:
    """Makes the compiled loss call `functions`, and update its metrics only if `metrics`."""
    pairs = zip(compiled._flat_losses, functions, strict=True)
    terms = [term._replace(loss=function) for term, function in pairs]
    trackers = compiled._metrics if metrics else [None] * len(terms)
    return swapped(compiled, _flat_losses=terms, _metrics=trackers)


def blind_to_replicas(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Lets a `LossScaleOptimizer` run outside the replicas of a `tf.distribute` strategy."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return contextlib.nullcontext()
    return swapped(optimizer, _tf_apply=optimizer._common_apply)


def borrowed_loss(
    model: keras.Model, lender: keras.Model
) -> contextlib.AbstractContextManager[None]:
    """Makes `model.compute_loss` see the compiled loss and the penalties of `lender`."""
    # Keras takes an empty list for no override, and would bring the regularisers back.
    losses = lender.losses or [keras.ops.zeros(()) for _ in weight_penalties(model)[:1]]
    return swapped(model, _compile_loss=lender._compile_loss, _losses_override=losses)


@contextlib.contextmanager
def without_sample_weights(model: keras.Model) -> Iterator[None]:
    """Makes the compiled loss and metrics ignore sample weights, which building needs none of."""

    def unweighted(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda y, output, sample_weight=None: method(y, output, None)

    with contextlib.ExitStack() as stack:
        for part, name in (compiled_loss(model), "call"), (compiled_metrics(model), "update_state"):
            if part is not None:
                stack.enter_context(swapped(part, **{name: unweighted(getattr(part, name))}))
        yield


def without_compiled_loss(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Makes Keras's own `compute_loss` give zero, and build nothing."""
    return swapped(model, _compile_loss=lambda *_: keras.ops.zeros(()))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Leaves the layer call and the scopes in progress, so that new variables get real values."""
    with contextlib.ExitStack() as stack:
        for name in ("current_call_ctx", "stateless_scope", "symbolic_scope", "autocast_scope"):
            stack.enter_context(_global(name, None))
        yield


@contextlib.contextmanager
def _global(name: str, value: Any) -> Iterator[None]:
    before = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, before)


def in_scope(scope: keras.StatelessScope | None) -> contextlib.AbstractContextManager[None]:
    """Goes back to a stateless scope that encloses the present one, or to none."""
    return _global("stateless_scope", scope)


def own_initialization() -> contextlib.AbstractContextManager[None]:
    """Keeps variables that wait for their first value from getting it inside."""
    return _global("uninitialized_variables", [])


def building_at_once() -> contextlib.AbstractContextManager[None]:
    """Builds the layers that are deserialized inside, which would wait for the whole model."""
    return _global("serialization_deferred_build_state", None)


def same_call_context() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes contexts in which layers inherit `training` and its like as they would now.

    In any thread, unseeded random numbers then come from this one's generator.
    """
    saved, thread = copy.copy(global_state.get_global_attribute("current_call_ctx")), thread_state()
    if saved is not None:
        saved.entry_layer = None  # It would keep the whole model alive.

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with _global("current_call_ctx", copy.copy(saved)), as_in_thread(thread):
            yield

    return context


def thread_state() -> dict[str, Any]:
    """What Keras calls its global state, of which each thread has its own."""
    return global_state.GLOBAL_STATE_TRACKER.__dict__


@contextlib.contextmanager
def as_in_thread(state: dict[str, Any]) -> Iterator[None]:
    """A context with the global seed generator and the distribution of another `thread_state`."""
    names = ("global_seed_generator", "distribution") if state is not thread_state() else ()
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(_global(name, state.get(name)))
        yield
        state.update({name: thread_state()[name] for name in names if state.get(name) is None})


def torch_device() -> str:
    """Where the PyTorch backend puts new tensors."""
    return _backend.ops.core.get_device()


def store_anew(variable: keras.Variable, value: Any) -> None:
    """Gives `variable` a new backend variable, on the device in force."""
    variable._initialize(value)


def workers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that change the weights: `optimizer`, or those that it hands them on to."""
    inner = getattr(optimizer, "inner_optimizer", None)
    parts = getattr(optimizer, "_inner_optimizers", ()) if inner is None else [inner]
    return [worker for part in parts for worker in workers(part)] or [optimizer]


@contextlib.contextmanager
def without_reduction(optimizer: keras.Optimizer, strategy: Any) -> Iterator[None]:
    """Makes an optimizer on TensorFlow sum nothing over replicas, and use `strategy` if given."""
    changes = {} if strategy is None else {"_distribution_strategy": strategy}
    with contextlib.ExitStack() as stack:
        for worker in workers(optimizer):
            stack.enter_context(swapped(worker, _all_reduce_sum_gradients=list, **changes))
        yield


def around_updates(
    apply_gradients: Callable[..., None],
    place: Callable[..., Any],
    *,
    when: Callable[..., bool],
    clip: Callable[..., Any],
    change: Callable[..., None],
    decorate: Callable[..., Any],
) -> Callable[..., None]:
    """Wraps `_backend_apply_gradients`, to run the parts of an update through these functions.

    Args:
        apply_gradients: That method of an optimizer.
        place: Takes the gradients and their weights, and gives the gradients to use.
        when: Takes the same. Where it gives `False`, the update is Keras's own.
        clip: Takes the optimizer, its clipping and the gradients.
        change: Takes the optimizer, its weight decay or its update, the weights, and the further
            arguments of that function: none, or the gradients and the learning rate.
        decorate: Wraps the whole.
    """

    @decorate
    def in_parts(optimizer: keras.Optimizer, grads: Any, weights: Any) -> None:
        step = optimizer._backend_update_step

        def update(grads: Any, weights: Any, rate: Any) -> None:
            change(optimizer, lambda w, g, rate: step(g, w, rate), weights, grads, rate)

        with swapped(
            optimizer,
            _clip_gradients=functools.partial(clip, optimizer, optimizer._clip_gradients),
            _apply_weight_decay=functools.partial(change, optimizer, optimizer._apply_weight_decay),
            _backend_update_step=update,
        ):
            apply_gradients(optimizer, place(grads, weights), weights)

    def wrapper(optimizer: keras.Optimizer, grads: Any, weights: Any) -> None:
        (in_parts if when(grads, weights) else apply_gradients)(optimizer, grads, weights)

    return wrapper


def without_ddp(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Keeps the PyTorch backend from wrapping `model` in `DistributedDataParallel`."""
    return swapped(model, _initialize_ddp=lambda: None)


def without_jit(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """A context in which `model` makes its functions as with `jit_compile=False`."""
    return swapped(model, _jit_compile=False)


@contextlib.contextmanager
def skipping_gaps(optimizer: keras.Optimizer) -> Iterator[None]:
    """Makes `optimizer` pass over a gradient of `None` in silence, even if it gets no other."""

    def skipping(worker: keras.Optimizer) -> Callable[..., None]:
        def apply(grads: list[Any], trainable_variables: Any = None) -> None:
            pairs = zip(grads, trainable_variables or optimized_variables(worker), strict=True)
            if present := [pair for pair in pairs if pair[0] is not None]:
                original(*map(list, zip(*present, strict=True)))

        original = worker.apply
        return apply

    with contextlib.ExitStack() as stack:
        for worker in workers(optimizer):
            stack.enter_context(swapped(worker, apply=skipping(worker)))
        yield


def variable_around(value: Any, name: str) -> keras.Variable:
    """A Keras variable whose stored value is `value` itself, a variable of the backend."""
    with isolated():
        variable = keras.Variable(value, name=name, autocast=False)
    variable._value = value
    return variable


def retrace(model: keras.Model) -> None:
    """Makes anew each function of a loop that the model has, also for a loop that is running."""
    for phase in ("train", "test", "predict"):
        if getattr(model, f"{phase}_function", None) is not None:
            getattr(model, f"make_{phase}_function")(force=True)


def sync_state(model: keras.Model) -> None:
    """Writes back the values that a stateless `fit` holds in place of the model's variables."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


def hold_state(model: keras.Model, state: tuple[list[Any], ...]) -> None:
    """Gives a stateless trainer `state` as the latest, and writes it back to the variables."""
    names = ["trainable", "non_trainable", "optimizer", "metrics"]
    if len(state) < len(names):
        names.remove("optimizer")
    model._jax_state = {
        f"{name}_variables": group for name, group in zip(names, state, strict=False)
    }
    model._jax_state_synced = False
    sync_state(model)


class Model(keras.Model):
    """A model that gets to see its data before `fit`, `evaluate` or their one-batch forms run."""

    def _before_steps(self, iterator: Any, batch: Any, build: Callable[[Any], None]) -> None:
        """Gets an epoch iterator or one batch, and Keras's own way to build from a batch."""
        raise NotImplementedError

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        build = super()._symbolic_build
        self._before_steps(iterator, data_batch, lambda batch: build(data_batch=batch))

    _maybe_symbolic_build = _symbolic_build

    def _at_epoch_end(self, logs: dict[str, Any], from_metrics: dict[str, Any]) -> dict[str, Any]:
        """The logs of an epoch, given those of its last step and what Keras would make of them."""
        return from_metrics

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        return self._at_epoch_end(logs, super()._get_metrics_result_or_logs(logs))
