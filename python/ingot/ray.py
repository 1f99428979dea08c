"""An engine on a Ray cluster. Each worker loads the one file for its own device."""

import asyncio
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import ingot
from ingot._opening import Source
from ingot._queue import Arrays


def _load(engine: Source | ray.ObjectRef, options: Mapping[str, Any]) -> ingot.Engine:
    source = ray.get(engine) if isinstance(engine, ray.ObjectRef) else engine
    context = ray.get_runtime_context()
    if context.get_actor_id():
        # Several workers share a node, so each keeps to the cores that Ray gave it.
        cores = math.ceil(context.get_assigned_resources().get("CPU", 1))
        options = {"threads": cores, **options}
    return ingot.load(source, **options)


class Predictor:
    """For `Dataset.map_batches`: takes each input from the column of its name, and gives the
    outputs beside the other columns.

    `engine` is a path that every node can read, the file's bytes, or `ray.put` of those. The
    options are those of `ingot.load`.
    """

    def __init__(self, engine: Source | ray.ObjectRef, **options: Any) -> None:
        self._engine = _load(engine, options)
        self._inputs = [info.name for info in self._engine.inputs]
        extents = {info.shape[0] for info in self._engine.inputs if info.shape}
        self._fixed_rows = next((extent for extent in extents if isinstance(extent, int)), None)

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> Arrays:
        others = {name: column for name, column in batch.items() if name not in self._inputs}
        inputs = {name: column for name, column in batch.items() if name in self._inputs}
        for info in self._engine.outputs:
            if info.name in others:
                raise ingot.InputError(f"the output '{info.name}' would replace a column")
        rows = len(next(iter(batch.values())))
        step = self._fixed_rows or rows
        parts = [self._run(inputs, start, step, rows) for start in range(0, rows, step)]
        return others | {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, inputs: Arrays, start: int, count: int, rows: int) -> Arrays:
        """Repeats the last row where the model needs more than are left."""
        end = start + count
        chosen = slice(start, end) if end <= rows else np.arange(start, end).clip(max=rows - 1)
        outputs = self._engine.run({name: column[chosen] for name, column in inputs.items()})
        for name, output in outputs.items():
            if output.shape[:1] != (count,):
                raise ingot.ModelError(f"the output '{name}' lacks a row for each row of the input")
        return {name: output[: rows - start] for name, output in outputs.items()}


class _Replica:
    def __init__(
        self, engine: Source | ray.ObjectRef, capacity: int, options: Mapping[str, Any]
    ) -> None:
        self._queue = ingot.Queue(_load(engine, options), capacity=capacity)

    async def run(self, inputs: Mapping[str, Any]) -> Arrays:
        return await asyncio.wrap_future(self._queue.submit(inputs))

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import PlainTextResponse, Response

        body = await request.body()
        try:
            inputs = dict(np.lib.npyio.NpzFile(io.BytesIO(body)))
        except Exception as error:  # NumPy and zipfile raise many kinds.
            return PlainTextResponse(f"the body is not an .npz file: {error}", 400)
        try:
            outputs: dict[str, Any] = await self.run(inputs)
        except ingot.InputError as error:
            return PlainTextResponse(str(error), 400)
        packed = io.BytesIO()
        np.savez(packed, **outputs)
        return Response(packed.getvalue(), media_type="application/octet-stream")


def deployment(
    engine: Source | ray.ObjectRef,
    *,
    load_options: Mapping[str, Any] | None = None,
    max_ongoing_requests: int = 64,
    **options: Any,
) -> Any:
    """An application for `serve.run`. The options are those of `serve.deployment`.

    Its handle has `run(inputs)`, and over HTTP it answers an .npz of inputs with one of outputs.
    """
    from ray import serve

    options = {"name": "ingot", "max_ongoing_requests": max_ongoing_requests, **options}
    # With room for all that Serve lets in, the queue never blocks the replica's event loop.
    return serve.deployment(**options)(_Replica).bind(
        engine, max_ongoing_requests, load_options or {}
    )
