"""Every stored format, its migration, and the names that released pickles use."""
