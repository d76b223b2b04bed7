"""A fitted model as a module of plain torch operations. Start at ``freezing.py``."""

from .freezing import freeze

__all__ = ["freeze"]
