"""The policy-gradient loss, weighted for samples that older weights drew."""

from torch import Tensor

MAX_RATIO = 2.0


def policy_loss(current: Tensor, behaviour: Tensor, advantage: Tensor) -> Tensor:
    """Each token's loss, from its log-probability now and when it was sampled."""
    ratio = (current.detach() - behaviour).exp().clamp(max=MAX_RATIO)
    return -ratio * advantage * current
