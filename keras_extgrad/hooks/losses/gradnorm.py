"""Loss weights that are learned, so that all losses fall at the same pace."""

from typing import Any

import keras
from keras import ops

from keras_extgrad.hooks.losses.combine import CombineLosses, log_conflicts
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.settings import NeededSetting
from keras_extgrad.values.types import Tensor


@keras.saving.register_keras_serializable("keras_extgrad")
class GradNorm(CombineLosses):
    """Learns a weight for each loss that evens out their gradients' norms (Chen et al., 2018).

    A loss that has fallen less than the others, since the first step, is given a larger norm. The
    weights start at 1, keep that mean, and are logged under the names of their outputs.

    Args:
        alpha: How strongly a slow loss is favoured: a number or a schedule. At 0, none is.
        optimizer: That of the weights. The default is the paper's, `Adam(0.025)`. No step may take
            more than half of a weight, which keeps it above zero.
        at: A site that the losses share, where the norms are taken and the weights act. Left out,
            the norms are those of the shared weights, and the weights act on the whole model.
        name: The hook's name.
    """

    alpha = NeededSetting(minimum=0)
    weighs_heads = True
    needs_whole_batch = False

    def __init__(
        self, alpha: Any = 1.5, *, optimizer: Any = None, at: Any = None, name: str | None = None
    ) -> None:
        super().__init__(at=at, name=name)
        self.alpha = alpha
        self.optimizer = keras.optimizers.get(optimizer or keras.optimizers.Adam(0.025))

    def build(self, shapes: dict[str, Any]) -> None:
        # The losses are not known until `compile`, so there is room for one on each output.
        assert self.spec is not None
        size = (len(keras.tree.flatten(self.spec.outputs)),)
        self.loss_weights = self.add_weight(size, "ones", trainable=True, name="loss_weights")
        self.first_losses = self.add_weight(size, "zeros", name="first_losses")
        self.optimizer.build([self.loss_weights])

    def factors(self, gramian: Tensor, ctx: Context) -> Tensor:
        weights = ops.copy(self.loss_weights[: len(ctx.losses)])
        ctx.accumulate("gramian", gramian, degree=2)
        ctx.log(list(ctx.losses), weights)
        return weights

    def on_update(self, totals: dict[str, Any], ctx: Context) -> None:
        if "gramian" not in totals:
            return
        log_conflicts(totals["gramian"], ctx)
        count = len(ctx.losses)
        spare = [(0, self.loss_weights.shape[0] - count)]
        losses = ops.cast(ops.stack(list(ctx.losses.values())), self.dtype)
        first = ops.where(self.first_losses[:count] > 0, self.first_losses[:count], losses)
        self.first_losses.assign(ops.pad(first, spare))
        ratios = ops.where(first > 0, ops.relu(losses) / first, 1)
        paces = ops.divide_no_nan(ratios, ops.mean(ratios)) ** self.value_of("alpha", ctx)

        # The derivative of `sum(abs(weights * norms - targets))`, with the targets held fixed.
        before, norms = (
            ops.copy(self.loss_weights[:count]),
            ops.sqrt(ops.diagonal(totals["gramian"])),
        )
        targets = ops.mean(before * norms) * paces
        slope = ops.cast(ops.sign(before * norms - targets) * norms, self.dtype)
        self.optimizer.apply([ops.pad(slope, spare)], [self.loss_weights])
        after = ops.maximum(self.loss_weights[:count], ops.maximum(before / 2, 1e-12))
        self.loss_weights.assign(ops.pad(after / ops.mean(after), spare, constant_values=1))
