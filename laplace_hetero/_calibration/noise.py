"""The noise model: a small network from a readout to each target's log-variance.

Nothing outside this file depends on its form. The rest calls ``fit_noise`` and the model, and
stores the model's buffers as the arguments of its constructor. Stored models must keep opening, so
a new form is a new class here, and ``restored`` tells the forms apart.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, softplus

from .._math.linalg import leading_directions
from .._storage.error_bars_2 import LinearNoise
from .law import typical_square

FOLDS = 5
# Standardized covariates are clipped at this size, so that far rows get no extreme noise.
_CLIP = 4.0

# Each part of the readout enters through this many principal components, with this total variance.
_COMPONENTS, _VARIANCE = 32, 2.0
_UNITS, _DF, _OWN = 16, 5.0, 0.5
_RATE, _DECAY, _AVERAGING = 5e-3, 0.1, 0.1
# A batch has at most this many positions and values, and at least this share of held-out ones.
_BATCH, _BATCH_VALUES, _HELD_OUT_SHARE = 256, 2**15, 0.3
# Training stops after this many checks without a gain per value. Held-out scores are noisy, so the
# weights at the checks are averaged, with `softmax(_SHARPNESS * score)`.
_STEPS_PER_CHECK, _PATIENCE, _LEAST_GAIN, _SHARPNESS = 15, 5, 3e-4, 0.3


class NoiseModel(nn.Module):
    """Maps covariates ``(..., F)`` to log-variances ``(..., K)``.

    They are clipped to ``ends`` ``(2, F)``. The ``weight`` and the ``bias`` then give ``H`` GELU
    units, which ``outer`` ``(K, H)`` reads, and a linear term for each target. Where one of the
    last ``K`` covariates is under the first row of ``exact`` ``(2, K)``, its second row holds.
    """

    ends: Tensor
    weight: Tensor
    bias: Tensor
    outer: Tensor
    exact: Tensor | None

    def __init__(
        self, ends: Tensor, weight: Tensor, bias: Tensor, outer: Tensor, exact: Tensor | None = None
    ) -> None:
        super().__init__()
        tensors = {"ends": ends, "weight": weight, "bias": bias, "outer": outer, "exact": exact}
        for name, value in tensors.items():
            self.register_buffer(name, value)

    def forward(self, covariates: Tensor) -> Tensor:
        outer, exact = self.outer, self.exact
        values = linear(covariates.clamp(*self.ends), self.weight, self.bias)
        units, direct = values.split([outer.shape[1], outer.shape[0]], -1)
        log_variance = direct + linear(gelu(units), outer)
        if exact is None:
            return log_variance
        return torch.where(covariates[..., -exact.shape[1] :] < exact[0], exact[1], log_variance)

    def variance(self, covariates: Tensor) -> Tensor:
        return self.forward(covariates).exp()

    def average_log_variance(self, summaries: Tensor) -> Tensor:
        """Return one number for each row, from the mean of its covariates, which comes first."""
        return self.forward(summaries[:, : self.ends.shape[1]]).mean(1)

    def finished(
        self, factor: float, offset: Tensor, exact: Sequence[Tensor] | None
    ) -> "NoiseModel":
        """Return the model of ``factor`` times the log-variance plus ``offset``, with ``exact``."""
        weight, bias, direct = self.weight.clone(), self.bias.clone(), slice(-len(self.outer), None)
        weight[direct] *= factor
        bias[direct] = factor * bias[direct] + offset.to(bias)
        rule = None if exact is None else torch.stack(list(exact)).to(bias)
        return NoiseModel(self.ends, weight, bias, factor * self.outer, rule)


def restored(buffers: Mapping[str, Tensor]) -> NoiseModel | LinearNoise:
    """Return the model that has these buffers."""
    return LinearNoise(buffers) if "slopes" in buffers else NoiseModel(**buffers)


def _standardized(covariates: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    return ((covariates - center) * scale).clamp(-_CLIP, _CLIP)


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _components(values: Tensor, whole: bool, generator: torch.Generator) -> Tensor:
    """Return columns that span about the leading principal components of one part of a readout."""
    width = values.shape[1]
    basis = leading_directions(values, width if whole else _COMPONENTS, generator)
    total = (values @ basis).square().sum(1).mean()
    return basis * (min(_VARIANCE, width) / total.clamp(min=1e-6)).sqrt()


class _Rows(NamedTuple):
    """Components ``u``, and the logarithms of squared residuals and of epistemic variances.

    The second is in the units of ``_Weights``, whose ``exp`` is ``_DF - 2`` times a variance.
    """

    u: Tensor
    log_square: Tensor
    log_epistemic: Tensor
    weight: Tensor
    fold: Tensor

    def take(self, index: Tensor | slice) -> "_Rows":
        return _Rows._make(part[index] for part in self)

    def losses(self, s: Tensor) -> Tensor:
        """Return the weighted negative log-likelihood under a Student-t."""
        s = s.logaddexp(self.log_epistemic)
        return self.weight * (s / 2 + (_DF + 1) / 2 * softplus(self.log_square - s))

    def level(self) -> Tensor:
        """Return about the best constant for each target."""
        total = self.weight.sum(0).clamp(min=1e-30)
        level = (self.weight * self.log_square).sum(0) / total
        for _ in range(12):
            pull = (self.weight * (self.log_square - level).sigmoid()).sum(0) / total
            level += ((_DF + 1) * pull).where(pull > 0, 1).log()
        return level


def _by_target(weights: Tensor) -> Tensor:
    """Add the last column, which all the targets share, to each one's own, which learns slower."""
    return weights[..., -1:] + _OWN * weights[..., :-1]


class _Weights(NamedTuple):
    """A model for each fold, on the first axis. Training rows get an ``offset`` and a ``gain``."""

    hidden: Tensor
    hidden_bias: Tensor
    outer: Tensor
    slopes: Tensor
    level: Tensor
    offset: Tensor
    gain: Tensor

    def __call__(self, u: Tensor, trained_on: Tensor | float) -> Tensor:
        """Map components ``(N, D)`` to ``(FOLDS, N, K)``."""
        u = u.expand(FOLDS, -1, -1)
        units = gelu(torch.baddbmm(self.hidden_bias, u, self.hidden))
        s = torch.baddbmm(u @ _by_target(self.slopes), units, _by_target(self.outer))
        return s * (1 + trained_on * self.gain) + (self.level + trained_on * self.offset)

    def unseen(self, rows: _Rows) -> Tensor:
        """Return each row's value under the model without its fold, or the average of all."""
        folds = torch.arange(FOLDS, device=rows.u.device).unsqueeze(1)
        shares = torch.where(rows.fold >= 0, rows.fold == folds, 1 / FOLDS).unsqueeze(-1)
        pieces = zip(rows.u.split(2048), shares.split(2048, 1))
        return torch.cat([(self(u, 0.0) * share).sum(0) for u, share in pieces])


def _initial(train: _Rows, valid: _Rows, generator: torch.Generator) -> _Weights:
    u, targets, level = valid.u, valid.weight.shape[1], valid.level()
    explained = (
        (valid.log_epistemic - level).exp().where(valid.weight > 0, torch.nan).nanmedian(0).values
    )
    explained = explained.nan_to_num().clamp(max=0.5)
    level = level + (-explained).log1p()
    size = u.square().sum(1).mean().clamp(min=0.1).rsqrt()
    return _Weights(
        hidden=size * _normal(generator, FOLDS, u.shape[1], _UNITS).to(u),
        hidden_bias=0.5 * _normal(generator, FOLDS, 1, _UNITS).to(u),
        outer=u.new_zeros(FOLDS, _UNITS, targets + 1),
        slopes=u.new_zeros(FOLDS, u.shape[1], targets + 1),
        level=level.repeat(FOLDS, 1, 1),
        offset=(train.level() - level).repeat(FOLDS, 1, 1),
        gain=u.new_zeros(FOLDS, 1, 1),
    )


def _train(rows: _Rows, most_checks: int, generator: torch.Generator) -> _Weights:
    """Return weights that are averaged over the training, by their held-out likelihood."""
    valid, train = ((rows.fold >= 0) == side for side in (True, False))
    valid, train, targets = valid.nonzero()[:, 0], train.nonzero()[:, 0], rows.weight.shape[1]
    judges = rows.take(valid[:: 1 + len(valid) * (targets + 20) // 200_000])
    weights = _initial(rows.take(train[:: 1 + len(train) // 5000]), judges, generator)
    kept, average = (_Weights._make(part.clone() for part in weights) for _ in range(2))
    groups = [{"params": weights[:4]}, {"params": weights[4:], "weight_decay": 0.0}]
    for part in weights:
        part.requires_grad_()
    optimizer = torch.optim.AdamW(groups, _RATE, weight_decay=_DECAY, fused=True)  # type: ignore[arg-type]
    folds = torch.arange(FOLDS, device=valid.device).view(-1, 1, 1)
    size = min(_BATCH, max(32, _BATCH_VALUES // targets))
    held = round(size * max(_HELD_OUT_SHARE, len(valid) / len(rows.u)))

    def drawn(index: Tensor, count: int) -> Tensor:
        return index[torch.randint(max(1, len(index)), (count,), generator=generator, device="cpu")]

    best, stalls, total = math.inf, 0, -math.inf
    for check in range(most_checks + 1):
        for step in range(max(0, check - 1) * _STEPS_PER_CHECK, check * _STEPS_PER_CHECK):
            batch = rows.take(torch.cat([drawn(valid, held), drawn(train, size - held)]))
            own = batch.fold.unsqueeze(1)
            with torch.enable_grad():
                s = weights(batch.u, (own < 0).to(batch.u))
                (batch.losses(s) * (own != folds)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_lerp_(list(average), list(weights), max(_AVERAGING, 1 / (step + 1)))
        loss = float(judges.losses(average.unseen(judges)).sum(dtype=torch.float64))
        total = np.logaddexp(total, -_SHARPNESS * loss)
        torch._foreach_lerp_(list(kept), list(average), math.exp(-_SHARPNESS * loss - total))
        stalls = 0 if loss < best - _LEAST_GAIN * float(judges.weight.sum()) else stalls + 1
        best = min(best, loss)
        if stalls == _PATIENCE:
            break
    return kept


def fit_noise(
    covariates: Tensor,
    widths: list[int],
    residuals: Tensor,
    weight: Tensor,
    fold: Tensor,
    epistemic: Tensor | None = None,
) -> tuple[NoiseModel, Tensor]:
    """Return the average of one model for each fold, and every position's log-variance.

    That of a held-out position comes from the model that has not seen its fold.

    Parameters
    ----------
    covariates, widths
        ``(N, F)``, and the widths of the readout's parts.
    residuals, weight : Tensor
        ``(N, K)`` in float64.
    fold : Tensor
        ``(N,)``; -1 for the rows that the network was trained on, whose residuals are too small.
    epistemic : Tensor, optional
        The part of the held-out residuals' variance that is no noise. Until that is known, the fit
        is a rough and quick one.
    """
    generator, held_out = torch.Generator().manual_seed(0), fold >= 0
    counted = (weight.any(1) | ~weight.any()).nonzero().squeeze(1)
    some = covariates[counted[:: 1 + len(counted) // 5000]]
    std, center = torch.std_mean(some, 0, correction=0)
    scale = torch.where(std > 16 * torch.finfo(std.dtype).eps * center.abs(), 1 / std, 0)
    parts = [part[:, own > 0] for part, own in zip(some.split(widths, 1), scale.split(widths))]
    z = (
        _standardized(some, center, scale)[:, scale > 0]
        .float()
        .split([p.shape[1] for p in parts], 1)
    )
    # Indicators of which at most one is set have no leading components.
    slots = [bool(((part == 0) | (part == 1)).all() and part.sum(1).max() <= 1) for part in parts]
    reduced = torch.block_diag(*(_components(p, whole, generator) for p, whole in zip(z, slots)))
    basis = reduced.new_zeros(len(scale), max(1, reduced.shape[1]))
    basis[scale > 0, : reduced.shape[1]] = reduced
    u = [_standardized(part, center, scale).float() @ basis for part in covariates.split(4096)]
    typical, known = typical_square(residuals[held_out], weight[held_out]), torch.zeros_like(weight)
    typical = typical.nan_to_num(1.0)  # For a target without any noise.
    if epistemic is not None:
        known[held_out] = (_DF - 2) * epistemic
    log_square, log_known = (
        (residuals.square() / typical + 1e-6).log(),
        (known / typical + 1e-20).log(),
    )
    rows = _Rows(torch.cat(u), log_square.float(), log_known.float(), weight.float(), fold)
    weights, unit = (
        _train(rows.take(counted), 4 if epistemic is None else 40, generator),
        (typical / (_DF - 2)).log(),
    )
    first = torch.cat(
        [weights.hidden.permute(1, 0, 2).flatten(1), _by_target(weights.slopes).mean(0)], 1
    )
    first = ((basis @ first).to(scale) * scale.unsqueeze(1)).T.contiguous()
    bias = torch.cat([weights.hidden_bias.flatten(), weights.level.mean((0, 1)) + unit])
    reach = _CLIP * std * (scale > 0)
    model = NoiseModel(
        ends=torch.stack([center - reach, center + reach]),
        weight=first,
        bias=(bias - first.double() @ center.double()).to(center),
        outer=(_by_target(weights.outer).flatten(0, 1).T / FOLDS).to(center).contiguous(),
    )
    return model, weights.unseen(rows) + unit
