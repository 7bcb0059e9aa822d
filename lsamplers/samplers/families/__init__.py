"""The samplers themselves, a file for each family."""
