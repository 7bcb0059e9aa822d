"""Sources whose samples are fetched by index."""
