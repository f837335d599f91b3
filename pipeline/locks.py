"""One build at a time in a folder. A lock never outlasts a build that is killed."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..core.errors import CiprError
from ..support.console import logger
from ..support.storage import Storage

BEAT_SECONDS = 3.0
_BEATS_TO_EXPIRE = 5


class Lock:
    def confirm(self) -> None:
        """Raises if another build has taken over."""


@contextmanager
def locked(out: Storage, name: str) -> Iterator[Lock]:
    if not out.local:
        with _Lease(out, name).held() as lease:
            yield lease
        return
    import filelock

    lock = filelock.FileLock(out.local / name, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _busy(out) from None
    try:
        yield Lock()
    finally:
        with suppress(OSError):  # while it is held, or a second build could lock the file as it goes
            (out.local / name).unlink()
        lock.release()


def _busy(out: Storage) -> CiprError:
    return CiprError(f"another build is writing to {out}")


class _Lease(Lock):
    """An object store has no locks. The holder keeps rewriting a file, and one that stands still is taken."""

    def __init__(self, out: Storage, name: str) -> None:
        self._out, self._name, self._owner = out, name, uuid.uuid4().hex.encode()
        self._ended = threading.Event()

    @contextmanager
    def held(self) -> Iterator[Lock]:
        if not self._out.create(self._name, self._owner):
            self._take_over()
        beating = threading.Thread(target=self._beat, daemon=True)
        beating.start()
        try:
            yield self
        finally:
            self._ended.set()
            beating.join()
            with suppress(OSError, CiprError):
                self.confirm()
                self._out.remove(self._name)

    def confirm(self) -> None:
        if not (self._out.read(self._name) or b"").startswith(self._owner):
            raise _busy(self._out)

    def _take_over(self) -> None:
        logger.info(f"Waiting to see whether another build still writes to {self._out}.")
        seen = self._out.read(self._name)
        for _ in range(_BEATS_TO_EXPIRE):
            time.sleep(BEAT_SECONDS)
            if self._out.read(self._name) not in (seen, None):
                raise _busy(self._out)
        self._out.write(self._name, self._owner)
        time.sleep(BEAT_SECONDS)  # of two that took it at once, the later keeps it
        self.confirm()

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            with suppress(OSError, CiprError):
                self.confirm()
                self._out.write(self._name, self._owner + uuid.uuid4().hex.encode())
