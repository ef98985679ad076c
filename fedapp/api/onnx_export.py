"""A model as one ONNX graph, from raw columns to predictions."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx
import onnxscript  # noqa: F401  # torch's exporter needs it, and would say so only later
import torch
from onnx import TensorProto, helper, numpy_helper

from fedapp.api.model import Model
from fedapp.tables.encoding import LARGEST, Encoder
from fedapp.tables.reading.columns import replacements
from fedapp.tables.schema import Category
from fedapp.tables.spellings import (
    MAYBE_MISSING,
    MISSING,
    SEPARATORS,
    category_key,
    position_of,
    positions_of,
)
from fedapp.version import __version__

OPSET, ML_OPSET, IR_VERSION = 18, 3, 8
OPSET_FOR_LISTS = 20  # the first with regular expressions


class _Predictions(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = model.to_torch()
        self.task = model.blend.task

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.task.predictions(self.network(inputs).mT)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Inputs are names, or arrays that become constants. Returns the output's name."""
        name = name or f"fedapp/{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        domain = "ai.onnx.ml" if operator == "LabelEncoder" else ""
        self.nodes.append(helper.make_node(operator, names, [name], domain=domain, **attributes))
        return name

    def table(self, columns: list[str]) -> str:
        return self.add(
            "Concat", *(self.add("Unsqueeze", c, np.array([1])) for c in columns), axis=1
        )

    def _constant(self, value: Any) -> str:
        name = f"fedapp/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def to_onnx(model: Model) -> bytes:
    """Each column is a one-dimensional input: doubles for numbers and dates, else strings."""
    graph = _Graph()
    schema = model.schema
    opset = OPSET_FOR_LISTS if any(own.is_list for own in schema.categories) else OPSET
    network, results = _exported(model, opset)
    graph.add("Identity", _encode(graph, model), name=network.input[0].name)
    graph.nodes += network.node
    graph.constants += network.initializer
    outputs = []
    for (name, example), result in zip(results.items(), network.output, strict=True):
        name += "_" * (name in schema.kinds)
        if example.is_floating_point():
            graph.add("Identity", result.name, name=name)
            kind = result.type.tensor_type.elem_type
        else:
            graph.add("Gather", np.array(schema.classes, object), result.name, name=name)
            kind = TensorProto.STRING
        outputs.append(helper.make_tensor_value_info(name, kind, ["rows", *example.shape[1:]]))
    inputs = [
        helper.make_tensor_value_info(
            name, TensorProto.STRING if kind == "category" else TensorProto.DOUBLE, ["rows"]
        )
        for name, kind in schema.kinds.items()
    ]
    exported = helper.make_model(
        helper.make_graph(graph.nodes, schema.label, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", ML_OPSET)],
        ir_version=IR_VERSION,
        producer_name="fedapp",
        producer_version=__version__,
    )
    helper.set_model_props(exported, {f"class {i}": name for i, name in enumerate(schema.classes)})
    onnx.checker.check_model(exported)
    return bytes(exported.SerializeToString())


def _exported(model: Model, opset: int) -> tuple[onnx.GraphProto, dict[str, torch.Tensor]]:
    """The network and the task's last step by torch's exporter, and an example of their results."""
    module = _Predictions(model).eval()
    example = torch.zeros(3, model.schema.inputs)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the libraries that are not installed
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module, (example,), dynamo=True, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                opset_version=opset, verbose=False,
            )  # fmt: skip
    finally:
        logger.setLevel(level)
    assert program
    graph = onnx.compose.add_prefix_graph(program.model_proto.graph, "network/")
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return graph, module(example)


def _encode(graph: _Graph, model: Model) -> str:
    """The steps of `Encoder.encode` and `Features`, with their constants."""
    schema = model.schema
    encoder = Encoder(model.schema)
    blocks, codes = [], []
    for category in schema.categories:
        codes += _options(graph, category) if category.is_list else [_code(graph, category, model)]
    if schema.numbers:
        raw = graph.table([_number(graph, number.name, model) for number in schema.numbers])
        is_missing = graph.add("IsNaN", graph.add("Sub", raw, raw))  # infinity is missing too
        standard = graph.add("Div", graph.add("Sub", raw, encoder.mean), encoder.spread)
        standard = graph.add("Where", is_missing, np.float64(0), standard)
        standard = graph.add("Cast", standard, to=TensorProto.FLOAT)
        standard = graph.add("Clip", standard, np.float32(-LARGEST), np.float32(LARGEST))
        lines = graph.add("Gather", standard, encoder.number_source.astype(np.int64), axis=1)
        lines = graph.add("Add", graph.add("Mul", lines, encoder.slope), encoder.intercept)
        blocks.append(graph.add("Min", graph.add("Max", lines, encoder.low), encoder.high))
        is_present = graph.add("Cast", graph.add("Not", is_missing), to=TensorProto.INT64)
        codes += [
            graph.add("Gather", is_present, np.int64(index), axis=1) for index in encoder.flagged
        ]
    if codes:
        spread = graph.add(
            "Gather", graph.table(codes), encoder.code_source.astype(np.int64), axis=1
        )
        matches = graph.add("Equal", spread, encoder.code.astype(np.int64))
        blocks.append(graph.add("Cast", matches, to=TensorProto.FLOAT))
    return graph.add("Concat", *blocks, axis=1)


def _number(graph: _Graph, name: str, model: Model) -> str:
    """Apply the run's `missing` and `recode` settings, where they name numbers."""

    def parsed(text: str) -> np.float64:
        try:
            return np.float64(text)
        except ValueError:
            return np.float64("nan")

    value = name
    for old, new in replacements(model.reading, name).items():
        if not np.isnan(parsed(old)):
            value = graph.add("Where", graph.add("Equal", name, parsed(old)), parsed(new), value)
    return value


def _code(graph: _Graph, category: Category, model: Model) -> str:
    """ONNX cannot fold case without a locale, so the table lists the usual spellings."""
    position = positions_of(category.values)
    known = (*MISSING, *MAYBE_MISSING, "NaN", "NaT", *position, *category.values)
    meanings = {text: text for text in known} | replacements(model.reading, category.name)
    table: dict[str, int] = {}
    for text, meaning in meanings.items():
        folded = category_key(text)
        spellings = [text, folded, text.upper(), text.title(), text.capitalize()]
        spellings += [f"{folded}.0"] if folded.lstrip("-").isdigit() else []
        table |= dict.fromkeys(spellings, position_of(meaning, position))
    return graph.add(
        "LabelEncoder", category.name,
        keys_strings=list(table), values_int64s=list(table.values()), default_int64=-1,
    )  # fmt: skip


def _options(graph: _Graph, category: Category) -> list[str]:
    """For each option of a list, 0 where a cell has it."""
    codes = []
    for option in category.values:
        pattern = rf"(.*{SEPARATORS})?\s*{_literal(option)}\s*({SEPARATORS}.*)?"
        pattern = pattern if option else "|".join(map(_literal, MISSING))
        is_there = graph.add("RegexFullMatch", category.name, pattern=f"(?is){pattern}")
        codes.append(graph.add("Cast", graph.add("Not", is_there), to=TensorProto.INT64))
    return codes


def _literal(text: str) -> str:
    """As RE2 escapes it."""
    return "".join(letter if letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)
