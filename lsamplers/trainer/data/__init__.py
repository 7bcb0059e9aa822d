"""A run's loaders: building them, feeding Lightning from them, and following changes to them."""
