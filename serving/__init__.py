"""Putting a model that expects canonical names behind an application's real ones."""

from .adapter import Adapter, Exchange

__all__ = ["Adapter", "Exchange"]
