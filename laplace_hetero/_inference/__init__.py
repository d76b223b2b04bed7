"""The Laplace approximation itself: a fit, a prior, and what follows from the two."""
