"""Whole jobs, built on the Laplace classes."""
