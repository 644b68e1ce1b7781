import contextlib

from . import explain as explain
from . import split as split
from .check.gradcheck import gradcheck as gradcheck
from .check.report import GradcheckReport as GradcheckReport
from .core.interception import paused as paused
from .core.taps import tap as tap
from .derivatives import grad as grad
from .derivatives import vjp as vjp
from .hooks.basic import Lambda as Lambda
from .hooks.basic import Reverse as Reverse
from .hooks.basic import Scale as Scale
from .hooks.basic import Stop as Stop
from .hooks.clip import Clip as Clip
from .hooks.feedback import DirectFeedback as DirectFeedback
from .hooks.losses.combine import CombineLosses as CombineLosses
from .hooks.losses.directions import MGDA as MGDA
from .hooks.losses.directions import CAGrad as CAGrad
from .hooks.losses.directions import UPGrad as UPGrad
from .hooks.losses.gradnorm import GradNorm as GradNorm
from .hooks.losses.pcgrad import PCGrad as PCGrad
from .hooks.monitor.hook import Monitor as Monitor
from .hooks.noise import Noise as Noise
from .hooks.schedules import DANNSchedule as DANNSchedule
from .hooks.supply import Supply as Supply
from .hooks.synthetic.hook import SyntheticGradient as SyntheticGradient
from .layers.custom import CustomGradientLayer as CustomGradientLayer
from .layers.host import HostLayer as HostLayer
from .layers.straight_through import StraightThrough as StraightThrough
from .layers.torch_module import TorchModule as TorchModule
from .model.attach import Attached as Attached
from .model.attach import attach as attach
from .model.gradients import Gradients as Gradients
from .model.model import ExtGradModel as ExtGradModel
from .model.run import Run as Run
from .model.standalone import StandaloneHook as StandaloneHook
from .privacy.dpsgd import DPSGD as DPSGD
from .protocol.context import Context as Context
from .protocol.hook import GradientHook as GradientHook
from .protocol.settings import Setting as Setting
from .protocol.sites import attention_of as attention_of
from .protocol.sites import input_of as input_of
from .stages.partition import partition as partition
from .stages.stage import Stage as Stage

def _naming_versions() -> contextlib.AbstractContextManager[None]: ...
