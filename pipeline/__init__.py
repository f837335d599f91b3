"""From a manifest to a dataset of pairs."""

from typing import TYPE_CHECKING

from ..support.imports import lazy_exports

if TYPE_CHECKING:
    from .builder import build
    from .in_memory import pairs
    from .readers.formats import Format, SourceFile
    from .store import Dataset

__all__ = ["Dataset", "Format", "SourceFile", "build", "pairs"]
__getattr__ = lazy_exports(
    __name__,
    {
        "build": "builder",
        "pairs": "in_memory",
        "Dataset": "store",
        "Format": "readers.formats",
        "SourceFile": "readers.formats",
    },
)
