"""What the `lsamplers` command does."""
