"""A frozen copy of the model, and which of its weights the posterior covers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._math.heads import NaturalHeteroscedasticHead
from .._math.memory import require
from .._math.natural import check_layout
from .batches import BatchFormat, Inputs, map_inputs, take, tensors, to_device
from .copies import replicate

_WEIGHT_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_PROBE_ROWS = 4


def working_dtype(weights: list[Tensor]) -> torch.dtype:
    """Return the dtype of results: the weights' own, and at least float32."""
    return reduce(torch.promote_types, (weight.dtype for weight in weights), torch.float32)


class Network:
    """A snapshot ``module`` with a posterior over the parameters ``names``.

    With ``columns``, the posterior covers only those entries of their concatenation, in that
    order. ``shallow`` says that the parameters sit at the end of the model, so that little of the
    forward pass has to be kept for differentiation.
    """

    def __init__(
        self,
        module: nn.Module,
        names: list[str],
        batches: BatchFormat,
        columns: Tensor | None = None,
        shallow: bool = False,
    ) -> None:
        self.module = module
        self.names = names
        self.batches = batches
        self.shallow = shallow
        named = dict(module.named_parameters())
        self.weights: list[Tensor] = [named[name] for name in names]
        self.sizes = [weight.numel() for weight in self.weights]
        self.dtype = working_dtype(self.weights)
        self.device = self.weights[0].device
        self.input_device = next(module.parameters()).device
        self.columns = None if columns is None else columns.to(self.device)

    @property
    def shapes(self) -> list[torch.Size]:
        """The shapes of the posterior's parameters; a subnetwork is one vector."""
        return [w.shape for w in self.weights] if self.columns is None else [self.columns.shape]

    def vector(self) -> Tensor:
        """Return the posterior's mean, ``(P,)``."""
        flat = torch.cat([weight.flatten() for weight in self.weights]).to(self.dtype)
        return flat if self.columns is None else flat[self.columns]

    def shifted(self, offsets: Tensor) -> dict[str, Tensor]:
        """Return the named weights, moved by ``offsets`` of shape ``(..., P)``."""
        if self.columns is not None:
            spread = offsets.new_zeros(*offsets.shape[:-1], sum(self.sizes))
            offsets = spread.index_copy(-1, self.columns, offsets)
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
        """The ``columns`` within each parameter, and the permutation back to their own order."""
        assert self.columns is not None
        ordered, source = self.columns.sort()
        edges = pairwise(accumulate(self.sizes, initial=0))
        inside = [ordered[(ordered >= start) & (ordered < stop)] - start for start, stop in edges]
        return inside, source.argsort()

    @cached_property
    def vectorizes(self) -> bool:
        """Whether ``vmap`` is worth a try: it has no rule for recurrent layers."""
        return not any(isinstance(part, nn.RNNBase) for part in self.module.modules())

    @cached_property
    def heads(self) -> list[str]:
        """The names of the model's natural heads, unless their behaviour was overridden."""
        return [
            name
            for name, module in self.module.named_modules()
            if type(module).forward is NaturalHeteroscedasticHead.forward
        ]

    @cached_property
    def sole_head(self) -> str | None:
        """The natural head whose plain Linear holds all of the posterior's weights, if any."""
        for name in self.heads:
            linear = self.module.get_submodule(name).get_submodule("linear")
            own = [id(weight) for weight in (linear.weight, linear.bias) if weight is not None]
            uses = [id(w) for _, w in self.module.named_parameters(remove_duplicate=False)]
            if (
                type(linear) is nn.Linear
                and not linear._forward_hooks
                and self.columns is None
                and own == [id(weight) for weight in self.weights]
                and all(uses.count(weight) == 1 for weight in own)
            ):
                return name
        return None


class Runner:
    """Calls a model under the caller's autocast, which ``isolated`` keeps from everything else."""

    def __init__(self, device: torch.device) -> None:
        self.kind = device.type
        self.grad = torch.is_grad_enabled()
        self.autocast = torch.is_autocast_enabled(self.kind)
        self.dtype = torch.get_autocast_dtype(self.kind)

    def __call__(self, function: Any, *args: Any) -> Tensor:
        if not self.autocast:
            return check_layout(function(*args))
        with torch.autocast(self.kind, self.dtype):
            return check_layout(function(*args))


@contextmanager
def isolated(device: torch.device) -> Iterator[Runner]:
    """Leave the caller's ``inference_mode``, ``no_grad`` and autocast; turn gradients off."""
    runner = Runner(device)
    with torch.inference_mode(False), torch.no_grad():
        if runner.autocast:
            with torch.autocast(device.type, enabled=False):
                yield runner
        else:
            yield runner


def few_rows(x: Inputs, batches: BatchFormat) -> Inputs:
    """Return two to four rows of ``x``, or all of it if its entries do not line up by row."""
    rows = batches.rows(x)
    if any(value.shape[:1] not in ((rows,), ()) for value in tensors(x)):
        return x
    few = take(x, rows, [0, 0] if rows == 1 else slice(_PROBE_ROWS))
    return map_inputs(few, lambda value: value.detach() if isinstance(value, Tensor) else value)


def check_self_contained(module: nn.Module, x: Inputs, run: Runner) -> None:
    """Raise if the snapshot's output depends on a trainable tensor that it does not own."""
    with torch.enable_grad():
        escaped = run(replicate(module), x).requires_grad
    if escaped:
        raise ValueError(
            "The model reaches weights through a closure or a global, so they cannot be tracked. "
            "Register every layer as a submodule and call it as `self.layer(...)` in `forward`."
        )


def parameters_under(module: nn.Module, layers: list[str]) -> list[str]:
    """Return the names of the parameters inside the named modules, in the model's order."""
    known = dict(module.named_modules(remove_duplicate=False))
    for layer in layers:
        if layer not in known or next(known[layer].parameters(), None) is None:
            owners = [name for name, part in known.items() if list(part.parameters(recurse=False))]
            raise ValueError(
                f"`last_layer_name` {layer!r} names no module with parameters. The model ends "
                f"with {owners[-4:]}."
            )
    inside = {id(weight) for layer in layers for weight in known[layer].parameters()}
    return [name for name, weight in module.named_parameters() if id(weight) in inside]


def find_last_layers(module: nn.Module, x: Inputs, run: Runner) -> list[str]:
    """Return each Linear or convolution that reaches the output through no other one."""
    copy, cuts = replicate(module), []

    def cut(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        cuts.append((names[layer], output.detach().requires_grad_()))
        return cuts[-1][1].clone()

    names: dict[nn.Module, str] = {
        part: name for name, part in copy.named_modules() if isinstance(part, _WEIGHT_LAYERS)
    }
    for layer in names:
        layer.register_forward_hook(cut)
    with torch.enable_grad():
        total = run(copy, to_device(x, next(module.parameters()).device)).sum()
    if not total.requires_grad:
        raise ValueError(
            "No Linear or convolution reaches the model's output differentiably. Name the head "
            "with `last_layer_name`, and check that `forward` does not detach its result."
        )
    grads = torch.autograd.grad(total, [leaf for _, leaf in cuts], allow_unused=True)
    return [name for (name, _), grad in zip(cuts, grads) if grad is not None]
