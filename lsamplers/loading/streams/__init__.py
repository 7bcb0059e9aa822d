"""Sources that read an IterableDataset."""
