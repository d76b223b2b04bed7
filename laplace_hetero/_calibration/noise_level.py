"""The share of the fitted distribution's spread that is the labels' noise.

The validation rows show only the sum of the noise and the mean's error. To tell them apart,
``_math/label_noise.py`` fits a Gaussian process with the network's tangent kernel to up to 900
labels, with noise in proportion to a preliminary estimate of each error's scale. The ratio of that
noise to the validation labels' squared residuals is the noise's share of the predictive variance.
Each row enters that ratio in units of its own scale, and with a residual of at most three scales.

Whatever the spread of the errors' fitted Gaussian mixture has beyond that share is the *remainder*,
and is epistemic. It is shrunk by the James-Stein factor ``1 - 2 (standard error / remainder)**2``,
and is never negative. The predictive distribution does not depend on it. If the user gives
``noise_variance``, that sets the share instead.
"""

import torch
from torch import Tensor

from .._math.label_noise import NoiseShare, noise_share, share_weights
from .._math.outliers import wild_labels
from .._math.subsample import subsample
from .gradients import GradientKernel
from .noise_model import NoiseModel
from .sample import Sample
from .scale import Scale


def checked_noise(noise_variance: object, sample: Sample) -> Tensor | None:
    """Return the argument ``noise_variance`` as ``(K,)``, or refuse it."""
    if noise_variance is None:
        return None
    positions = sample.positions
    try:
        listed = torch.as_tensor(noise_variance, dtype=torch.float64).detach().reshape(-1)
        noise = listed.to(positions.y).expand(positions.y.shape[1])
    except (TypeError, ValueError, RuntimeError):
        noise = positions.y.new_full((1,), torch.nan)
    if not (noise.isfinite() & (noise >= 0)).all():
        raise ValueError(
            f"`noise_variance` must be a number of at least 0, or one for each of the "
            f"{positions.y.shape[1]} target(s). It got {noise_variance!r}."
        )

    weight = positions.weight * sample.held_out.unsqueeze(1)
    squares = positions.residuals.square()
    mean_square = (weight * squares).sum(0) / weight.sum(0)
    # The noise is a part of the error, so only sampling can make it the larger of the two.
    error = (weight * (squares - mean_square)).square().sum(0).sqrt() / weight.sum(0)
    too_large = noise > 2 * mean_square + 4 * error
    if too_large.any():
        target = int(too_large.nonzero()[0])
        raise ValueError(
            f"`noise_variance` is {noise[target]:.3g} for target {target}, but its whole mean "
            f"squared error on `val_loader` is only {mean_square[target]:.3g}. Pass a variance and "
            "not a standard deviation, in the labels' squared units, and validate on rows that the "
            "model was not trained on."
        )
    return noise


def _predicted(
    sample: Sample, among: Tensor, noise: NoiseModel, residuals: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Apply the noise model to a subsample of the data points in the mask ``among``.

    Return their indices, and their errors, aleatoric variances and total variances ``(n, K)``.
    """
    positions = sample.positions
    index = subsample(among.nonzero().squeeze(1), max(1000, 2**15 // residuals.shape[1]))
    covariates = positions.covariates[index]
    y = positions.y[index]
    center = (y - residuals[index]).to(covariates)
    moments = noise.split(center, noise.read(covariates), variance[index].to(center))
    aleatoric = moments.aleatoric.double()
    return index, y - moments.mean, aleatoric, aleatoric + moments.epistemic


def estimated_share(
    sample: Sample,
    kernel: GradientKernel,
    scale: Scale,
    noise: NoiseModel,
    residuals: Tensor,
    variance: Tensor,
) -> Tensor:
    """Return the share ``(K,)`` of the ``noise`` model's variance that is noise, not model error.

    A Gaussian process with the network's tangent ``kernel`` estimates the labels' noise, in
    proportion to the preliminary error ``scale``. ``residuals`` and ``variance`` ``(N, K)`` are the
    errors of the networks' mean on the rows in ``sample``, and that mean's calibrated variance.
    """
    kept = kernel.positions
    std = scale(kept.covariates)
    weight = sample.noisy_weight(kept)
    weight = weight * ~wild_labels(kept.residuals / std * (weight > 0), kept.y, kept.covariates)
    estimate = noise_share(kernel.matrix, kept.y, kept.residuals, weight, std, kernel.held_out)

    index, errors, aleatoric, total = _predicted(
        sample, sample.held_out, noise, residuals, variance
    )
    std = scale(sample.positions.covariates[index])
    weight = share_weights(sample.errors.weight[index], std, sample.positions.residuals[index])

    def ratio(first: Tensor, second: Tensor) -> Tensor:
        return (weight * first).sum(0) / (weight * second).sum(0)

    # With bounds or a refit, the final mean has other errors than the networks' own.
    factor = ratio(sample.positions.residuals[index].square(), errors.square())
    rescaled = NoiseShare(factor * estimate.share, factor * estimate.standard_error)
    return rescaled.of(ratio(aleatoric, total))


def known_share(
    sample: Sample, known: Tensor, noise: NoiseModel, residuals: Tensor, variance: Tensor
) -> Tensor:
    """Return the share ``(K,)`` of the errors' fitted variance that counts as the labels' noise.

    That variance is the ``noise`` model's own, without the posterior's. The share makes the
    aleatoric variance average to ``known``, the noise variance that the user gave, and may exceed
    1.
    """
    everywhere = torch.ones_like(sample.held_out)
    index, _, aleatoric, _ = _predicted(sample, everywhere, noise, residuals, variance)
    weight = sample.positions.weight[index]
    return (known * weight.sum(0) / (weight * aleatoric).sum(0)).nan_to_num(1.0)
