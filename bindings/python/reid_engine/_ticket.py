"""The claim on a queued call's result."""

import math
import time

from reid_engine import _native
from reid_engine._embeddings import Embeddings, embeddings_of

# Python notices Ctrl-C only between native calls.
LONGEST_NATIVE_WAIT = 0.1


class Ticket:
    """From `Engine.submit`. Any thread may collect it, as often as it likes."""

    def __init__(self, ticket: _native.Ticket, dimension: int) -> None:
        self._ticket, self._dimension = ticket, dimension

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._ticket.wait(0)

    def result(self, timeout: float | None = None) -> Embeddings:
        """Waits for the call. After `timeout` seconds it raises TimeoutError, and can be asked again."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._ticket.wait(min(max(deadline - time.monotonic(), 0), LONGEST_NATIVE_WAIT)):
            if time.monotonic() >= deadline:
                raise TimeoutError("the call has not finished")
        return embeddings_of(self._ticket.rows(), self._dimension)
