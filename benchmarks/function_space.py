"""The `"gp"` structure, lowrank and `condition`: cost and accuracy, on one thread in float32.

python benchmarks/function_space.py
"""

import warnings
from functools import partial

import torch
from laplace import Laplace
from sizes import sized
from speed import NAME, extra_megabytes, mlp, seconds
from tables import print_table

from laplace_hetero import NaturalGaussianNLLLoss


def problem(rows, widths, steps, rate):
    """Return a briefly trained tanh network, its batches, and 500 new inputs."""
    x, model = torch.randn(rows + 500, widths[0]), mlp(*widths)
    y = (
        x[:, :1].sin()
        + x[:, 1:2] * x[:, 2:3] / 2
        + 0.3 * (x[:, 3:4] / 2).exp() * torch.randn(len(x), 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), rate, weight_decay=1e-3, fused=True)
    for batch in torch.randint(rows, (steps, 128)):
        optimizer.zero_grad()
        NaturalGaussianNLLLoss()(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model, list(zip(x[:rows].split(500), y[:rows].split(500))), x[rows:]


def fitted(model, data, structure, **options):
    la = Laplace(model, NAME, "all", structure, **options)
    la.fit(data)
    return la


def std(model, data, query, structure, **options):
    return fitted(model, data, structure, **options)(query)[2].sqrt()


def against(exact, other):
    return f"{(other / exact - 1).abs().median():.1%}", f"{(other / exact).median():.2f}"


def million_weights():
    model, data, query = problem(*sized((1000, (512, 768, 768), 30), (40, (8, 4), 2)), 3e-4)
    tuned = fitted(model, data, "gp", n_subset=sized(1000, 40))
    tuned.optimize_prior_precision(n_steps=1)
    work = partial(std, model, data, query, prior_precision=tuned.prior_precision)
    works = {"gp": partial(work, "gp", n_subset=sized(1000, 40))} | {
        s: partial(work, s) for s in ("kron", "diag")
    }
    exact = works["gp"]()
    rows = [
        [name, f"{time:.2f}", f"{extra_megabytes(run):.0f}", *against(exact, run())]
        for (name, run), time in zip(works.items(), seconds(*works.values(), budget=10))
    ]
    print_table(["A million weights", "CPU seconds", "extra MB", "median error", "ratio"], rows)


def ten_thousand_rows():
    model, data, query = problem(*sized((10_000, (8, 32, 32), 1500), (40, (8, 4), 2)), 3e-3)
    full = fitted(model, data, "full")
    full.optimize_prior_precision(n_steps=1)
    work = partial(std, model, data, query, prior_precision=full.prior_precision)
    exact = full(query)[2].sqrt()
    others = {f"gp, {n} rows": work("gp", n_subset=n) for n in sized((250, 500, 1000), [20])}
    others |= {name: work(name) for name in ("kron", "diag")}
    for rank in 10, "auto":
        others[f"lowrank, {rank}"] = work("lowrank", backend_kwargs={"low_rank": rank})
    rows = [[name, *against(exact, other)] for name, other in others.items()]
    print_table([f"{full.n_params:,} weights", "median error", "ratio"], rows)

    rows, new = [], (query[:10], torch.randn(10, 1))
    for subset, structure in (
        ("last_layer", "kron"),
        ("all", "diag"),
        ("all", "kron"),
        ("all", "full"),
        ("all", "gp"),
    ):
        la = Laplace(
            model,
            NAME,
            subset,
            structure,
            **{"n_subset": sized(500, 20)} if structure == "gp" else {},
        )

        def refit(la=la):
            la.fit(data)
            la(query[:1])

        (slow,) = seconds(refit, budget=0.5)
        alone, quick = seconds(
            partial(la.condition, *new), lambda la=la: la.condition(*new)(query[:1]), budget=1
        )
        times = (f"{value * 1e3:,.1f}" for value in (alone, quick, slow))
        rows.append([f"{subset}, {structure}", *times])
    print_table(["Milliseconds", "`condition`", "with a prediction", "refit and prediction"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "The standardized residuals|At rank")
    million_weights()
    ten_thousand_rows()
