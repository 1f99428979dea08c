"""A node with wrong inputs or attributes runs, or is refused with an error of Ingot's.

The nodes are ONNX's own cases, changed at random. INGOT_MUTATIONS sets how many are tried.
"""

import contextlib
import os
import random
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import ingot
from ingot import backend

NUMBERS = [-(2**63), -7, -2, -1, 0, 1, 2, 3, 5, 64, 2**63 - 1]


def change_attribute(node, rng):
    attribute = rng.choice(node.attribute)
    if attribute.ints and rng.random() < 0.7:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
    elif attribute.ints:
        attribute.ints[:] = rng.choice([attribute.ints[1:], [*attribute.ints, 1]])
    elif attribute.type == attribute.INT and rng.random() < 0.8:
        attribute.i = rng.choice(NUMBERS)
    else:
        node.attribute.remove(attribute)


def changed_tensor(x, rng):
    if x.dtype.kind == "i" and x.size and rng.random() < 0.5:
        x = x.copy()
        x.flat[rng.randrange(x.size)] = np.array(rng.choice(NUMBERS)).astype(x.dtype)
        return x
    shape = list(x.shape)
    if shape and rng.random() < 0.5:
        shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 7])
    else:
        shape = rng.choice([shape, shape[1:], [*shape, 2], [], [0]])
    return np.resize(x, shape).astype(rng.choice([x.dtype] * 6 + [np.int64, np.float32, bool]))


def mutate(case, rng):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs = list(case.data_sets[0][0])
    (node,) = model.graph.node
    for _ in range(rng.choice([1, 1, 2])):
        dice = rng.random()
        if dice < 0.3 and node.attribute:
            change_attribute(node, rng)
        elif dice < 0.4:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
        else:
            position = rng.randrange(len(inputs))
            x = inputs[position] = changed_tensor(np.asarray(inputs[position]), rng)
            info = model.graph.input[position]
            element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            info.CopyFrom(onnx.helper.make_tensor_value_info(info.name, element_type, x.shape))
    return model, inputs


def is_plain(case):
    inputs = case.data_sets[0][0]
    are_numbers = all(
        isinstance(x, np.ndarray | np.number) and x.dtype.kind in "biuf" for x in inputs
    )
    # A changed trip count may rightly run for ever.
    return (
        inputs
        and are_numbers
        and [node.op_type != "Loop" for node in case.model.graph.node] == [True]
    )


def test_mutated_cases():
    by_operator = {}
    with warnings.catch_warnings(action="ignore"):
        for case in filter(is_plain, collect_testcases(None)):
            by_operator.setdefault(case.model.graph.node[0].op_type, []).append(case)
        families = list(by_operator.values())
        count, ran = int(os.environ.get("INGOT_MUTATIONS", "3000")), 0
        for seed in range(count):
            rng = random.Random(seed)
            model, inputs = mutate(rng.choice(rng.choice(families)), rng)
            with contextlib.suppress(ingot.Error):
                backend.prepare(model).run(inputs)
                ran += 1
    assert 0.1 * count < ran < 0.9 * count
