"""The Laplace approximation itself: the curvature, the prior, the evidence and the predictions."""
