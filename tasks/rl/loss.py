"""Each token's loss, from its log-probability now, when it was sampled, and under the starting model."""

from torch import Tensor

MAX_RATIO = 2.0


def ratio_of(current: Tensor, behaviour: Tensor) -> Tensor:
    """The weight that corrects for a token having been drawn by older weights."""
    return (current.detach() - behaviour).exp().clamp(max=MAX_RATIO)


def policy_loss(current: Tensor, behaviour: Tensor, advantage: Tensor) -> Tensor:
    return -ratio_of(current, behaviour) * advantage * current


def kl_loss(current: Tensor, behaviour: Tensor, starting: Tensor) -> Tensor:
    """Over sampled tokens, its gradient averages to that of KL(current ‖ starting). The usual exp(d) - d - 1 gives
    the gradient of the reverse."""
    return ratio_of(current, behaviour) * (current - starting).square() / 2
