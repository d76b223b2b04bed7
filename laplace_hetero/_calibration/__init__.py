"""``add_error_bars`` and the parts of its result. Start at ``error_bars.py``."""
