"""A pytest plugin that takes the package's wrappers off, and registers it by the two hooks."""

from importlib import import_module

import laplace

from laplace_hetero._host.likelihood import NaturalGaussianLikelihood, NaturalLikelihood
from laplace_hetero._host.registration import our_class

for module_name, name in (
    ("laplace.laplace", "_all_subclasses"),
    ("laplace", "get_likelihood"),
    ("laplace.likelihoods", "get_likelihood"),
    ("laplace.marglik_training", "get_likelihood"),
):
    module = import_module(module_name)
    setattr(module, name, getattr(module, name).__wrapped__)

NaturalLikelihood.laplace_class = staticmethod(our_class)
laplace.likelihoods.register_likelihood(NaturalGaussianLikelihood)
