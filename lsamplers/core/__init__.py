"""What every layer shares: errors, the permutation, stored state, seeds and collectives."""

__version__ = "0.2.0"
