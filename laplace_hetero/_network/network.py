"""A frozen copy of the model, and which of its weights the posterior covers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from .._math.heads import NaturalHeteroscedasticHead, ToNatural
from .._math.layout import NATURAL, Layout, NaturalLayout
from .._math.memory import require
from .._math.natural import HALF_PRECISION, widened
from .batches import BatchFormat
from .calling import run
from .copies import snapshot
from .inputs import Inputs, to_device
from .precision import half_dtype
from .readout import Readout
from .synthetic import InputShapes, synthetic_input


def working_dtype(weights: list[Tensor]) -> torch.dtype:
    """Return the dtype in which results are computed: the weights', and at least float32."""
    dtypes = (weight.dtype for weight in weights if weight.is_floating_point())
    return reduce(torch.promote_types, dtypes, torch.float32)


@dataclass(frozen=True, eq=False)
class Network:
    """A frozen copy ``module`` of the user's model, and the parameters ``names`` with a posterior.

    The weights that the posterior is over are called covered.

    Attributes
    ----------
    batches : BatchFormat
        How the model's batches are read.
    columns : Tensor, optional
        The covered entries of the parameters' concatenation, in order; by default all.
    last_layer : bool
        Whether the parameters sit at the model's end, so that little has to be differentiated.
    discovered : bool
        Whether the last layers were found by running some rows, so that later rows are checked.
    input_layout : list, optional
        The shapes of a few rows of input, from which ``example`` makes up an input.
    layout : Layout
        How the model's output is read.
    readout : Readout, optional
        Which activations and other features a forward pass collects as a noise model's input.
    """

    module: nn.Module
    names: list[str]
    batches: BatchFormat
    columns: Tensor | None = None
    last_layer: bool = False
    discovered: bool = False
    input_layout: InputShapes | None = None
    layout: Layout = NATURAL
    readout: Readout = field(default_factory=Readout)

    def __post_init__(self) -> None:
        for name, weight in zip(self.names, self.weights):
            if weight.is_complex():
                raise ValueError(
                    f"The posterior is over real weights, but {name!r} is complex. Freeze it, or "
                    "store it as `torch.view_as_real(weight)`."
                )
        if self.columns is not None:
            object.__setattr__(self, "columns", self.columns.to(self.device))

    @cached_property
    def weights(self) -> list[Tensor]:
        """The parameter tensors that the posterior is over, in the order of ``names``."""
        named = dict(self.module.named_parameters())
        return [named[name] for name in self.names]

    @cached_property
    def sizes(self) -> list[int]:
        """The number of entries of each parameter tensor that the posterior is over."""
        return [weight.numel() for weight in self.weights]

    @cached_property
    def dtype(self) -> torch.dtype:
        return working_dtype(self.weights)

    @cached_property
    def device(self) -> torch.device:
        return self.weights[0].device

    @cached_property
    def input_device(self) -> torch.device:
        return next(self.module.parameters()).device

    @cached_property
    def half_dtype(self) -> torch.dtype | None:
        """The dtype of the model's weights in half precision, if it has any."""
        return half_dtype(self.module)

    def moved(self, x: Inputs) -> Inputs:
        """Return an input on the model's device."""
        return to_device(x, self.input_device, self.half_dtype)

    @property
    def is_natural(self) -> bool:
        """Whether the model outputs natural parameters, and so predicts its own noise variance."""
        return isinstance(self.layout, NaturalLayout)

    def run(self, module: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
        """Run ``module``, a copy of the model, and return its output with the targets last."""
        return run(module, x, weights, self.layout)

    def empty(self) -> Tensor:
        """Return an empty tensor of the model's dtype and device, to see what ``.to`` would do."""
        return torch.empty(0, dtype=self.half_dtype or self.dtype, device=self.device)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Network":
        """Return a copy whose tensors went through ``convert``, a function as in ``Module._apply``.

        A model in half precision keeps its dtype if ``convert`` gives half precision. In every
        other case the copy is in at least float32.
        """
        like = convert(self.empty())
        if self.half_dtype and like.dtype in HALF_PRECISION:
            return replace(self, module=snapshot(snapshot(self.module).to(like.device)))
        module = snapshot(self.module, widen=True)._apply(convert)
        return replace(self, module=snapshot(module, widen=True))

    def example(self) -> Inputs | None:
        """Return a few made-up rows of input, if their shapes are known."""
        if self.input_layout in (None, ["value", None]):  # The second is that of a record.
            return None
        assert self.input_layout is not None
        first = next(weight for weight in self.module.parameters() if weight.is_floating_point())
        return synthetic_input(self.input_layout, widened(first.new_empty(0)), self.half_dtype)

    @property
    def shapes(self) -> list[torch.Size]:
        """The shapes of the posterior's parameters; a subnetwork is one vector."""
        if self.columns is None:
            return [weight.shape for weight in self.weights]
        return [self.columns.shape]

    @property
    def size(self) -> int:
        """The number ``P`` of weights that the posterior is over."""
        if self.columns is None:
            return sum(self.sizes)
        return len(self.columns)

    def head(self, name: str) -> NaturalHeteroscedasticHead:
        """Return the model's ``NaturalHeteroscedasticHead`` submodule called ``name``."""
        head = self.module.get_submodule(name)
        assert isinstance(head, NaturalHeteroscedasticHead)
        return head

    def vector(self) -> Tensor:
        """Return the posterior's mean, ``(P,)``."""
        flat = torch.cat([weight.flatten() for weight in self.weights]).to(self.dtype)
        return flat if self.columns is None else flat[self.columns]

    def shifted(self, offsets: Tensor) -> dict[str, Tensor]:
        """Return the posterior's parameters by name, plus the flat ``offsets`` ``(..., P)``."""
        if self.columns is not None:
            zeros = offsets.new_zeros(*offsets.shape[:-1], sum(self.sizes))
            offsets = zeros.index_copy(-1, self.columns, offsets)
        parts = zip(self.names, self.weights, offsets.split(self.sizes, -1))
        return {name: w + part.reshape((*part.shape[:-1], *w.shape)) for name, w, part in parts}

    def require_draws(self, count: int, size: int) -> None:
        """Refuse ``count`` draws of ``size`` numbers each if they cannot fit in memory."""
        require(
            5 * count * size * self.dtype.itemsize,
            self.device,
            f"{count:,} draws of {size:,} numbers",
            'Lower `n_samples`, pass fewer rows, or use method="linearized", which draws nothing.',
        )

    @cached_property
    def picks(self) -> tuple[list[Tensor], Tensor]:
        """The indices of a subnetwork's weights within each parameter tensor, and a permutation.

        Each tensor's indices are sorted. The permutation takes the weights so selected,
        concatenated, back into the order of the user's ``subnetwork_indices``.
        """
        assert self.columns is not None
        ordered, source = self.columns.sort()
        edges = pairwise(accumulate(self.sizes, initial=0))
        inside = [ordered[(ordered >= start) & (ordered < stop)] - start for start, stop in edges]
        return inside, source.argsort()

    @cached_property
    def vectorizes(self) -> bool:
        """Whether ``vmap`` may work on the model. It has no batching rule for recurrent layers."""
        return not any(isinstance(part, nn.RNNBase) for part in self.module.modules())

    @cached_property
    def heads(self) -> list[str]:
        """The names of the model's ``NaturalHeteroscedasticHead`` modules.

        A head whose ``forward`` is overridden is left out.
        """
        return [
            name
            for name, module in self.module.named_modules()
            if type(module).forward is NaturalHeteroscedasticHead.forward
            and "forward" not in vars(module)
        ]

    @cached_property
    def has_natural_layer(self) -> bool:
        """Whether the model has one of this package's layers that give natural parameters."""
        kinds = NaturalHeteroscedasticHead, ToNatural
        return any(isinstance(module, kinds) for module in self.module.modules())

    @cached_property
    def sole_head(self) -> str | None:
        """The name of the ``NaturalHeteroscedasticHead`` that holds the whole posterior, or None.

        The posterior must be over exactly the parameters of the head's Linear. That Linear must
        have no forward hooks, and share its weights with no other layer.
        """
        if not self.is_natural:
            return None
        for name in self.heads:
            linear = self.head(name).linear
            in_head = [id(weight) for weight in (linear.weight, linear.bias) if weight is not None]
            uses = [id(w) for _, w in self.module.named_parameters(remove_duplicate=False)]
            if (
                type(linear) is nn.Linear
                and not (linear._forward_hooks or "forward" in vars(linear))
                and self.columns is None
                and in_head == [id(weight) for weight in self.weights]
                and all(uses.count(weight) == 1 for weight in in_head)
            ):
                return name
        return None
