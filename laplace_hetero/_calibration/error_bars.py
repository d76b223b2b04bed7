"""A finished predictor: what ``add_error_bars`` and ``condition`` return."""

from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._inference.fitted_model import FittedModel
from .._inference.predictor import Noise
from .._math.coupling import Coupling
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import Batch, observed, progress
from .._network.calling import own_modes, refuse_tracing
from .._network.inputs import Inputs, map_inputs
from .._storage import error_bars as storage
from .freezing import freeze
from .law import Law
from .networks import Networks
from .noise import restored
from .novelty import Novelty
from .screening import tame_values


class ErrorBars:
    """The predictive of one or more networks, split into aleatoric and epistemic variance.

    It holds its own copy of each network and never changes. Print it to see how it was made.
    Results have the shape of the model's own output.

    Attributes
    ----------
    enable_backprop : bool
        Whether predictions are differentiable in the inputs.
    """

    # The parts. Without a noise model, the network gives its own noise.
    _networks: Networks
    _noise_model: Any = None
    _law: Law
    _coupling: Coupling
    _novelty: Novelty | None = None
    # The least share of a loader's positions that the fit has read from memory.
    _sampled: float = 1.0

    def __init__(
        self,
        fitted_model: FittedModel,
        correlation: Tensor | None = None,
        enable_backprop: bool = False,
    ) -> None:
        self._networks, self._coupling = Networks((fitted_model,)), Coupling(correlation)
        self._law = Law(fitted_model.fit.approximation.family.df)
        self.enable_backprop = bool(enable_backprop)

    def _with_parts(self, **parts: object) -> Self:
        """Return a copy with other parts, named without their underscore."""
        twin = copy(self)
        vars(twin).update({f"_{name}": part for name, part in parts.items()})
        return twin

    @property
    def networks(self) -> Networks:
        refuse_tracing()
        return self._networks

    @property
    def noise(self) -> Noise:
        return None if (model := self._noise_model) is None else model.variance

    @property
    def fitted_model(self) -> FittedModel:
        return self.networks.members[0]

    @property
    def subset_of_weights(self) -> str:
        """Which weights the posterior covers."""
        return self.fitted_model.fit.approximation.subset.name

    @property
    def hessian_structure(self) -> str:
        """How their curvature is kept."""
        return self.fitted_model.fit.approximation.structure

    @property
    def df(self) -> float:
        """The predictive's degrees of freedom; ``math.inf`` if it is Gaussian."""
        return self._law.df

    @property
    def correlation(self) -> Tensor | None:
        """That of the targets' errors, ``(K, K)``, where it was estimated."""
        return self._coupling.along_last_axis(self._networks.network.layout)

    @correlation.setter
    def correlation(self, matrix: Tensor | None) -> None:
        self._coupling = Coupling.of(matrix, self._networks.network.layout)

    def predict_distribution(
        self, x: object, *, progress_bar: bool = False
    ) -> HeteroscedasticPredictive:
        """Predict each target's distribution. A row's draws move together as its errors do.

        Parameters
        ----------
        x : Tensor, mapping, graph or DataLoader
            One input, or batches of inputs with or without targets.
        progress_bar : bool
            Whether to show progress over the batches.
        """
        batches = progress(
            self._networks.network.batches.read_inputs(x), progress_bar, "Predicting"
        )
        moments = self.networks.over(batches, "marginals", self.enable_backprop, self.noise)
        return self._law.predictive(moments, self._networks.network.layout, self._coupling)

    def __call__(
        self, x: object, *, joint: bool = False, diagonal_output: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``(mean, aleatoric, epistemic)``; the arguments are a Laplace object's.

        Unless it is diagonal or joint, the last has the positions first, and then ``(K, K)``.
        """
        networks, layout = self.networks, self._networks.network.layout
        if not (joint or diagonal_output) and layout.target_axis is None:
            batches = self._networks.network.batches.read_inputs(x)
            mean, noise, roots = networks.over(
                batches, "whitened", self.enable_backprop, self.noise
            )
            roots = roots.squeeze(-2)  # Without an axis of targets, the last one stands in.
            return layout.outward(mean), layout.outward(noise), roots @ roots.mT
        mean, noise, epistemic = networks.moments(
            x,
            "joint" if joint else "none" if diagonal_output else "targets",
            self.enable_backprop,
            self.noise,
        )
        if joint:
            return mean, noise, epistemic
        arrange = layout.outward if diagonal_output else layout.along_last_axis
        return layout.outward(mean), layout.outward(noise), arrange(epistemic)

    def functional_samples(
        self,
        x: object,
        *,
        n_samples: int = 100,
        generator: torch.Generator | None = None,
        joint: bool = False,
    ) -> Tensor:
        """Draw the mean function, ``(S, ...)``; the arguments are a Laplace object's."""
        draws, _ = self.networks.linearized_draws(
            x, n_samples, generator, self.enable_backprop, across_rows=joint, across_targets=True
        )
        return self._networks.network.layout.outward(draws)

    def predictive_samples(
        self, x: object, *, n_samples: int = 100, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw targets, ``(S, ...)``; the arguments are a Laplace object's."""
        return self.predict_distribution(x).rsample((n_samples,), generator)

    def ood_p_value(self, x: object) -> Tensor:
        """Return the conformal p-value of how unusual each row's input is, ``(N,)``.

        Of rows like the validation rows, about 5% get under 0.05, and no more on average. The least
        value is one over the number of those rows plus one.

        Parameters
        ----------
        x : Tensor, mapping, graph or DataLoader
            As for ``predict_distribution``.
        """
        if self._novelty is None or self._noise_model is None:
            raise ValueError(
                "This predictor holds no scores of validation rows: it comes from a Laplace object "
                "or from an earlier release. Call `add_error_bars`."
            )
        network = self._networks.network
        (rows,) = self.fitted_model.over(network.batches.read_inputs(x), "summaries", False)
        with own_modes(network.device):
            return self._novelty.p_values(rows, self._noise_model.average_log_variance(rows))

    def condition(self, x: Inputs, y: Tensor, weight: Tensor | None = None) -> "ErrorBars":
        """Return a predictor that has also seen these rows; as for a Laplace object."""
        networks, network = self.networks, self._networks.network
        (batch,) = network.batches.read_checked([Batch(x, y, weight)])
        with own_modes(network.device):
            each = [
                fitted.gradients(batch.x, None if i else self.noise)
                for i, fitted in enumerate(networks.members)
            ]
            y, weight = observed(batch.y, batch.weight, each[0][0].double(), network.layout)
            (mean, noise, gradients), first = each[0], networks.members[0]
            z = (y - mean) / noise.double().sqrt()
            if (z.abs() > 8).any():  # Only then is the epistemic variance worth its cost.
                z = z / (1 + first.unconditioned.whiten(gradients).square().sum(-1) / noise).sqrt()
            precision = (1 if weight is None else weight) * tame_values(z, y) / noise.double()
            members = tuple(
                fitted.condition(gradients, y - mean, precision)
                for fitted, (mean, _, gradients) in zip(networks.members, each)
            )
        return self._with_parts(networks=replace(networks, members=members))

    def freeze(self, quantiles: Any = None) -> nn.Module:
        """Return a plain module from ``x`` to ``(mean, aleatoric, epistemic)``, for serving.

        Parameters
        ----------
        quantiles : sequence of float, optional
            With these, the module returns the predictive's quantiles, on a new first axis.
        """
        return freeze(self, self._noise_model, self._law, quantiles)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return a copy on another device or of another dtype, as ``Tensor.to`` does."""
        networks, network = self.networks, self._networks.network
        like = torch.empty(0, dtype=network.dtype, device=network.device).to(*args, **kwargs)
        if not like.is_floating_point():
            raise TypeError(f"`ErrorBars.to` takes a floating-point dtype, not {like.dtype}.")
        dtype = torch.promote_types(like.dtype, torch.float32)

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(like.device, dtype if tensor.is_floating_point() else None)

        def moved(part: Any) -> Any:
            return map_inputs(lambda v: v.to(like.device) if isinstance(v, Tensor) else v, part)

        members = tuple(fitted.converted(convert) for fitted in networks.members)
        return self._with_parts(
            networks=replace(networks, members=members),
            noise_model=self._noise_model and deepcopy(self._noise_model)._apply(convert),
            law=moved(self._law),
            coupling=moved(self._coupling),
            novelty=moved(self._novelty),
        )

    def _state(self) -> dict[str, Any]:
        """Return everything but the fits, in the form that ``_storage/error_bars.py`` describes."""
        model = self._noise_model
        return deepcopy(
            {
                "disagreement": self._networks.disagreement,
                "noise": model and dict(model.named_buffers()),
                "law": self._law._asdict(),
                "coupling": self._coupling._asdict(),
                "novelty": self._novelty and self._novelty._asdict(),
                "sampled": self._sampled,
                "enable_backprop": self.enable_backprop,
            }
        )

    def _restore(self, members: list[FittedModel], state: Mapping[str, Any]) -> None:
        self._networks = Networks(tuple(members), state["disagreement"])
        self._noise_model = state["noise"] and restored(state["noise"])
        self._law, self._coupling = Law(**state["law"]), Coupling(**state["coupling"])
        self._novelty = state["novelty"] and Novelty(**state["novelty"])
        self._sampled, self.enable_backprop = state["sampled"], state["enable_backprop"]

    def state_dict(self) -> dict[str, Any]:
        """Return everything but the model, as tensors and plain values, for ``from_state_dict``."""
        return storage.save(self._networks.members, self._state())

    @classmethod
    def from_state_dict(
        cls, model: nn.Module | list[nn.Module], state_dict: Mapping[str, Any]
    ) -> Self:
        """Return the predictor that a ``state_dict()`` was taken from.

        Parameters
        ----------
        model : nn.Module or list of nn.Module
            What ``add_error_bars`` got, with the same weights; anything else is refused.
        state_dict : mapping
            What ``state_dict()`` gave.
        """
        result = object.__new__(cls)
        result._restore(*storage.load(networks_in(model), state_dict))
        return result

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return storage.pack(self._networks.members, self._state())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(*storage.unpack(state))

    def __repr__(self) -> str:
        fitted, count = self.fitted_model, len(self._networks.members)
        mean = "the network's own" if count == 1 else f"that of {count} networks"
        mean = mean if fitted.shift is None else "refitted"
        if fitted.observations is not None:
            mean += f", conditioned on {len(fitted.observations)} new values"
        if self._sampled < 1:
            mean += f"; learned from a random {self._sampled:.1%} of a loader's positions"
        subset = f"{self.subset_of_weights!r} ({fitted.network.size:,} weights)"
        return (
            f"ErrorBars(subset_of_weights={subset}, hessian_structure={self.hessian_structure!r}, "
            f"df={self.df:.3g}, mean: {mean})"
        )


def networks_in(model: Any) -> list[nn.Module]:
    """Return one network, or several, as a list."""
    several = isinstance(model, list | tuple) or type(model) is nn.ModuleList
    models = list(model) if several else [model]
    if not models or not all(isinstance(m, nn.Module) and [*m.parameters()] for m in models):
        raise ValueError("`model` must be an nn.Module that has parameters, or a list of such.")
    return models
