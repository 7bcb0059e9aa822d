"""The parts that live in the model."""
