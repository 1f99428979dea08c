"""Ingot as an `onnx.backend.base.Backend`. This module needs the `onnx` package."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import ingot

type Feeds = dict[str, Any]
# How many tensors a sequence has. An empty optional has None, and a tensor counts as one.
type Lengths = tuple[int | None, ...]


class PreparedModel(base.BackendRep):
    """A compiled model.

    Engines take and give only tensors. A model with sequences or optionals among its inputs or
    outputs is therefore compiled when it runs, once for each set of lengths.
    """

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        weights = {weight.name for weight in model.graph.initializer}
        self._model = model
        self._options = options
        self._inputs = [info for info in model.graph.input if info.name not in weights]
        self._outputs = list(model.graph.output)
        self._engines: dict[tuple[Lengths, Lengths | None], ingot.Engine] = {}
        if _are_tensors(self._inputs + self._outputs):
            self._engine((1,) * len(self._inputs), (1,) * len(self._outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs in order, for inputs in order or by name."""
        if kwargs:
            raise ingot.OptionError(f"run takes no options, but was given {', '.join(kwargs)}")
        given = self._in_order(inputs)
        parts = [_parts(info, value) for info, value in zip(self._inputs, given, strict=True)]
        input_lengths = tuple(None if tensors is None else len(tensors) for tensors in parts)
        feeds = {
            _part_name(info, i): _to_storage(tensor, info)
            for info, tensors in zip(self._inputs, parts, strict=True)
            for i, tensor in enumerate(tensors or [])
        }
        lengths = self._output_lengths(input_lengths, feeds)
        has_tensors = any(lengths)
        results = self._engine(input_lengths, lengths).run(feeds) if has_tensors else {}
        outputs = [
            _collect(info, length, results)
            for info, length in zip(self._outputs, lengths, strict=True)
        ]
        return base.namedtupledict("Outputs", [info.name for info in self._outputs])(*outputs)

    def _in_order(self, inputs: Any) -> list[Any]:
        names = [info.name for info in self._inputs]
        if isinstance(inputs, np.ndarray):
            inputs = [inputs]
        if len(inputs) != len(names) or (isinstance(inputs, Mapping) and set(inputs) != set(names)):
            raise ingot.InputError(f"the model takes the inputs {names}")
        return [inputs[name] for name in names] if isinstance(inputs, Mapping) else list(inputs)

    def _output_lengths(self, input_lengths: Lengths, feeds: Feeds) -> Lengths:
        if _are_tensors(self._outputs):
            return (1,) * len(self._outputs)
        found = self._engine(input_lengths, None).run(feeds)
        counts = [int(found[f"{info.name}::length"]) for info in self._outputs]
        return tuple(None if count < 0 else count for count in counts)

    def _engine(self, input_lengths: Lengths, output_lengths: Lengths | None) -> ingot.Engine:
        """Without `output_lengths`, an engine that computes them."""
        key = input_lengths, output_lengths
        if key not in self._engines:
            model = self._model
            if not _are_tensors(self._inputs + self._outputs):
                model = onnx.ModelProto()
                model.CopyFrom(self._model)
                del model.graph.input[:], model.graph.output[:]
                for info, length in zip(self._inputs, input_lengths, strict=True):
                    _add_input(model.graph, info, length)
                for i, info in enumerate(self._outputs):
                    if output_lengths is None:
                        _add_length_output(model.graph, info)
                    else:
                        _add_output(model.graph, info, output_lengths[i] or 0)
            self._engines[key] = ingot.build(model, **self._options)
        return self._engines[key]


class Backend(base.Backend):
    """Keywords are those of `ingot.build`. The precision is FP32 unless one is given."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        return PreparedModel(model, **{"device": device.lower(), "precision": "fp32", **kwargs})

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except ingot.ModelError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors, at `opset_version` if that is given."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        described = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        for output, (dtype, _) in zip(outputs, outputs_info or [], strict=False):
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        version = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], node.op_type, described, outputs),
            opset_imports=[helper.make_opsetid("", version)],
        )
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        graph = onnx.parser.parse_graph("probe (float x) => (float y) { y = Identity(x) }")
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
        try:
            cls.prepare(model, device)
        except (ingot.DeviceError, ingot.OptionError):
            return False
        return True


prepare = Backend.prepare
is_compatible = Backend.is_compatible
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device


def _are_tensors(infos: list[onnx.ValueInfoProto]) -> bool:
    return not any(_is_optional(info) or _is_sequence(info) for info in infos)


def _is_optional(info: onnx.ValueInfoProto) -> bool:
    return info.type.HasField("optional_type")


def _content_type(info: onnx.ValueInfoProto) -> onnx.TypeProto:
    return info.type.optional_type.elem_type if _is_optional(info) else info.type


def _is_sequence(info: onnx.ValueInfoProto) -> bool:
    return _content_type(info).HasField("sequence_type")


def _tensor_type(info: onnx.ValueInfoProto) -> onnx.TypeProto:
    content = _content_type(info)
    return content.sequence_type.elem_type if _is_sequence(info) else content


def _part_name(info: onnx.ValueInfoProto, position: int) -> str:
    return info.name if _are_tensors([info]) else f"{info.name}::{position}"


def _parts(info: onnx.ValueInfoProto, value: Any) -> list[Any] | None:
    if value is None and _is_optional(info):
        return None
    return list(value) if _is_sequence(info) else [value]


def _narrow_dtype(info: onnx.ValueInfoProto) -> np.dtype | None:
    """The declared type, if it is one of 8 bits or fewer that engines hold in plain bytes."""
    number = _tensor_type(info).tensor_type.elem_type
    if number <= onnx.TensorProto.BFLOAT16:
        return None
    return helper.tensor_dtype_to_np_dtype(number)


def _to_storage(value: Any, info: onnx.ValueInfoProto) -> np.ndarray:
    array = np.asarray(value)
    dtype = _narrow_dtype(info)
    if dtype is None or array.dtype != dtype:
        return array
    return array.astype(np.int8) if dtype.name.startswith("int") else array.view(np.uint8)


def _from_storage(array: np.ndarray, info: onnx.ValueInfoProto) -> np.ndarray:
    dtype = _narrow_dtype(info)
    if dtype is None:
        return array
    return array.astype(dtype) if array.dtype == np.int8 else array.view(dtype)


def _collect(info: onnx.ValueInfoProto, length: int | None, results: Feeds) -> Any:
    if length is None:
        return None
    tensors = [_from_storage(results[_part_name(info, i)], info) for i in range(length)]
    return tensors if _is_sequence(info) else tensors[0]


def _add(graph: onnx.GraphProto, op: str, inputs: list[str], output: str, **attributes: Any) -> str:
    graph.node.append(helper.make_node(op, inputs, [output], **attributes))
    return output


def _add_input(graph: onnx.GraphProto, info: onnx.ValueInfoProto, length: int | None) -> None:
    names = [_part_name(info, i) for i in range(length or 0)]
    graph.input.extend(helper.make_value_info(name, _tensor_type(info)) for name in names)
    if _is_sequence(info) and length is not None:
        whole = f"{info.name}::content" if _is_optional(info) else info.name
        names = [_add(graph, "SequenceConstruct" if names else "SequenceEmpty", names, whole)]
    if _is_optional(info):
        _add(graph, "Optional", names, info.name)


def _content(graph: onnx.GraphProto, info: onnx.ValueInfoProto) -> str:
    if not _is_optional(info):
        return info.name
    return _add(graph, "OptionalGetElement", [info.name], f"{info.name}::element")


def _add_output(graph: onnx.GraphProto, info: onnx.ValueInfoProto, length: int) -> None:
    content = _content(graph, info)
    for i in range(length):
        name = _part_name(info, i)
        if _is_sequence(info):
            position = _add(graph, "Constant", [], f"{name}::position", value_int=i)
            _add(graph, "SequenceAt", [content, position], name)
        elif _is_optional(info):
            _add(graph, "Identity", [content], name)
        graph.output.append(helper.make_value_info(name, _tensor_type(info)))


def _add_length_output(graph: onnx.GraphProto, info: onnx.ValueInfoProto) -> None:
    """The length is -1 for an empty optional."""
    name = f"{info.name}::length"
    present, absent = (
        helper.make_graph([], name, [], [helper.make_empty_tensor_value_info(f"{name}::value")])
        for _ in range(2)
    )
    if _is_sequence(info):
        _add(present, "SequenceLength", [_content(present, info)], f"{name}::value")
    else:
        _add(present, "Constant", [], f"{name}::value", value_int=1)
    _add(absent, "Constant", [], f"{name}::value", value_int=-1)
    is_present = _add(graph, "OptionalHasElement", [info.name], f"{info.name}::is_present")
    _add(graph, "If", [is_present], name, then_branch=present, else_branch=absent)
    graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, []))
