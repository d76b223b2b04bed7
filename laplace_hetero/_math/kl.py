"""The KL divergence between Gaussian predictives, registered with ``torch.distributions``.

The package imports this module for that registration alone.
"""

import math

from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence, register_kl

from .predictive import HeteroscedasticPredictive


@register_kl(HeteroscedasticPredictive, HeteroscedasticPredictive)
@register_kl(HeteroscedasticPredictive, Normal)
@register_kl(Normal, HeteroscedasticPredictive)
def _gaussian_kl(p: Distribution, q: Distribution) -> Tensor:
    return kl_divergence(_as_normal(p), _as_normal(q))


def _as_normal(distribution: Distribution) -> Distribution:
    """Return a Gaussian predictive as a ``Normal``, and raise for any other predictive."""
    if not isinstance(distribution, HeteroscedasticPredictive):
        return distribution
    if distribution.df != math.inf or not distribution._marginal.is_single:
        raise NotImplementedError(
            "The KL divergence has a closed form only between Gaussians, not for a Student-t or a "
            "mixture. Estimate it: `y = p.rsample((1000,)); (p.log_prob(y) - q.log_prob(y))"
            ".mean(0)`."
        )
    return Normal(distribution.mean, distribution.stddev, validate_args=False)
