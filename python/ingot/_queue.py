"""Throughput: requests that run on several contexts, and may be joined into batches."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from numpy.typing import NDArray

from ingot import _native

type Arrays = dict[str, NDArray[Any]]


class Queue:
    """Runs requests on `contexts` contexts of each engine. The engines are of one model.

    Requests are joined along their first axis up to `max_batch_size` (default: the engine's own),
    waiting at most `max_delay_ms` for one another. With `capacity` waiting, `submit` blocks.
    """

    def __init__(
        self,
        engines: _native.Engine | Sequence[_native.Engine],
        *,
        contexts: int = 3,
        capacity: int = 64,
        max_batch_size: int | None = None,
        max_delay_ms: float = 1.0,
    ) -> None:
        self._queue = _native.Queue(
            [engines] if isinstance(engines, _native.Engine) else list(engines),
            contexts,
            capacity,
            max_batch_size or 0,
            round(1000 * max_delay_ms),
        )
        self._close = weakref.finalize(self, self._queue.close)

    def submit(self, inputs: Mapping[str, Any] | Sequence[Any]) -> Future[Arrays]:
        """Queue host arrays, which must not change until the future is done."""
        future: Future[Arrays] = Future()
        future.set_running_or_notify_cancel()

        def finish(take_outputs: Callable[[], Arrays]) -> None:
            try:
                outputs = take_outputs()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(outputs)

        self._queue.submit(inputs, finish)
        return future

    def close(self) -> None:
        """Finish what was submitted, and take no more."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
