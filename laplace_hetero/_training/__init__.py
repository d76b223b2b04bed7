"""Training a network together with its posterior."""
