"""Running and differentiating the user's model, always on private copies.

Start at ``tracer.py``, which gives outputs and Jacobians. ``network.py`` holds the copy and the
names of the weights that the posterior covers, and ``batches.py`` reads the loaders.

The package never imports torch_geometric: its batches are recognized by their attributes.
"""
