"""The loss functions of each head type."""

from collections.abc import Callable
from functools import partial

from darknet_py.network.heads import GaussianYolo, Head, Region, Yolo
from darknet_py.network.settings import ALIGNED
from darknet_py.yolo.losses.darknet import compute_darknet_loss
from darknet_py.yolo.losses.gaussian import compute_gaussian_loss
from darknet_py.yolo.losses.l1 import compute_l1_loss
from darknet_py.yolo.losses.mse import compute_mse_loss
from darknet_py.yolo.losses.region import compute_region_loss
from darknet_py.yolo.losses.terms import LossTerms, half_squared_error

type LossFunction = Callable[..., LossTerms]  # takes a HeadOutput, Targets and loss settings

LOSS_FUNCTIONS: dict[type[Head], dict[str, LossFunction]] = {
    Yolo: {"darknet": compute_darknet_loss, "l1": compute_l1_loss, "mse": compute_mse_loss},
    GaussianYolo: {"darknet": compute_gaussian_loss},
    Region: {"darknet": compute_region_loss},
}


def get_loss_names(head: Head) -> list[str]:
    """Return the losses that `head` supports.

    The aligned loss takes all heads together, so it is not in LOSS_FUNCTIONS.
    """
    return [*LOSS_FUNCTIONS[type(head)], *([ALIGNED] if type(head) is Yolo else [])]


def get_loss_function(head: Head, name: str) -> LossFunction:
    function = LOSS_FUNCTIONS[type(head)][name]
    if head.new_coords:
        # Darknet's gradient is always probability - target. For logits, that is the gradient of
        # BCE. This head receives probabilities, so it uses the squared error.
        return partial(function, criterion=half_squared_error)
    return function
