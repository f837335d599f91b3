"""Ending a run: whether enough of it was answered, and whether it replaces what the folder holds."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from ..core.errors import CiprError
from ..support.console import counted
from ..support.storage import atomic_path

_FEW, _FEW_SHARE = 3, 0.01


class Incomplete(CiprError):
    """More than a few answers are missing. The figures of the rest are stored, and are the `result`."""

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


def shortfall(missing: Mapping[str, int], total: int, noun: str, result: object) -> Incomplete | None:
    """`missing` counts by cause. Failures need not strike at random, so more than a few bias the figures."""
    count = sum(missing.values())
    if count <= min(max(_FEW, _FEW_SHARE * total), total / 2):
        return None
    cause = max(missing, key=missing.__getitem__)
    return Incomplete(f"{count:,} of {counted(total, noun)} lack an answer ({cause})", result)


def store(
    folder: Path, files: Mapping[str, bytes], failure: CiprError | None, has_fewer_answers: bool
) -> None:
    """Replace these files once all are written, then raise any `failure`. It may cost no earlier answer."""
    if failure and has_fewer_answers:
        raise CiprError(f"{failure}. The earlier results in {folder} are kept")
    with contextlib.ExitStack() as stack:
        for name, data in files.items():
            stack.enter_context(atomic_path(folder / name)).write_bytes(data)
    if failure:
        raise failure
