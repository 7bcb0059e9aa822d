"""The loader, and what it is made of. Nothing here knows Lightning."""
