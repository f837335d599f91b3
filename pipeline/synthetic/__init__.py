"""Template-generated samples, for a catalog's tools or for our built-in domains."""

from .generator import Generator, Synthetic

__all__ = ["Generator", "Synthetic"]
