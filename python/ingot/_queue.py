"""Throughput: requests that run on several contexts, and may be joined into batches."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, overload

from numpy.typing import NDArray

from ingot import _native

type Arrays = dict[str, NDArray[Any]]
type Tensors = Mapping[str, Any] | Sequence[Any]


class Queue:
    """Runs requests on `contexts` contexts of each engine. The engines are of one model.

    By default there are 4 contexts, and on a GPU 8 while more than 4,000 calls end in a second.

    Requests are joined along their first axis up to `max_batch_size` (default: the engine's own),
    waiting at most `max_delay_ms` for one another. With `capacity` waiting, `submit` blocks.
    """

    def __init__(
        self,
        engines: _native.Engine | Sequence[_native.Engine],
        *,
        contexts: int | None = None,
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

    @overload
    def submit(self, inputs: Tensors) -> Future[Arrays]: ...
    @overload
    def submit[T: Tensors](self, inputs: Tensors, outputs: T) -> Future[T]: ...
    def submit(self, inputs: Tensors, outputs: Tensors | None = None) -> Future[Any]:
        """Queue a call as `Engine.run` makes it. Leave its tensors alone until it is done."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def finish(take_outputs: Callable[[], Any]) -> None:
            try:
                results = take_outputs()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(results)

        self._queue.submit(inputs, outputs, finish)
        return future

    def close(self) -> None:
        """Finish what was submitted, and take no more."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
