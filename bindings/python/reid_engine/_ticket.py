"""The claim on a queued call's result."""

import math
import threading
import time

from reid_engine import _native
from reid_engine._embeddings import Embeddings, embeddings_of

# Python notices Ctrl-C only between native calls.
LONGEST_NATIVE_WAIT = 0.1


class Ticket:
    """From `Engine.submit`. Any thread may collect it, as often as it likes."""

    def __init__(self, ticket: _native.Ticket, dimension: int) -> None:
        self._ticket: _native.Ticket | Embeddings | Exception = ticket
        self._dimension, self._lock = dimension, threading.Lock()

    def done(self) -> bool:
        """Whether `result` would return at once."""
        if self._lock.acquire(blocking=False):
            self._poll_and_release(0)
        return not isinstance(self._ticket, _native.Ticket)

    def result(self, timeout: float | None = None) -> Embeddings:
        """Waits for the call. After `timeout` seconds it raises TimeoutError, and can be asked again."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while isinstance(self._ticket, _native.Ticket):
            wait = min(max(deadline - time.monotonic(), 0), LONGEST_NATIVE_WAIT)
            if self._lock.acquire(timeout=wait):
                self._poll_and_release(wait)
            if wait == 0 and isinstance(self._ticket, _native.Ticket):
                raise TimeoutError("the call has not finished")
        if isinstance(self._ticket, Exception):
            raise self._ticket
        return self._ticket

    def _poll_and_release(self, wait: float) -> None:
        try:
            if isinstance(self._ticket, _native.Ticket) and (rows := self._ticket.take(wait)):
                self._ticket = embeddings_of(rows, self._dimension)
        except Exception as error:
            self._ticket = error
        finally:
            self._lock.release()
