"""Parts that exist only where there are several ranks."""
