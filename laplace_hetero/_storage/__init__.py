"""Checkpoints and their migrations, and the code by which fits of earlier formats predict."""
