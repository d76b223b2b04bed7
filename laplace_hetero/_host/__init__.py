"""The adapter to laplace-torch: its likelihood, backends and classes, and their registration."""
