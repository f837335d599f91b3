"""From a manifest to a dataset of pairs."""

from typing import TYPE_CHECKING

from ..support.imports import lazy_exports

if TYPE_CHECKING:
    from .builder import build
    from .readers.formats import Format, SourceFile
    from .store import Dataset

__all__ = ["Dataset", "Format", "SourceFile", "build"]
__getattr__ = lazy_exports(
    __name__,
    {"build": "builder", "Dataset": "store", "Format": "readers.formats", "SourceFile": "readers.formats"},
)
