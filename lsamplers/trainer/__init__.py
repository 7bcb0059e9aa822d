"""The mixin, and everything that makes a Trainer resume exactly."""
