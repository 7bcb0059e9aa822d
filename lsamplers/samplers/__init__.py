"""Samplers: the base class, then one file per family."""
