"""A model as one ONNX graph, from raw columns to classes."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedapp.model import Model
from fedapp.tables.columns import replacements
from fedapp.tables.encoding import LARGEST, Encoder, positions_of
from fedapp.tables.schema import Category
from fedapp.tables.values import MAYBE_MISSING, MISSING, category_key
from fedapp.version import __version__

OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
IR_VERSION = 8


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
    graph, schema, layers = _Graph(), model.schema, model.layers
    value = _encode(graph, model)
    for matrix, bias in layers.parameters[:-1]:
        value = graph.add("Gemm", value, matrix, bias, transB=1)
        value = graph.add(layers.network.activation.capitalize(), value)
    value = graph.add("Gemm", value, *layers.parameters[-1], transB=1)
    if layers.gain:
        value = graph.add("MatMul", value, np.array([[0, layers.gain]], np.float32))
    taken = set(schema.kinds)
    probabilities, prediction = (
        f"{n}_" if n in taken else n for n in ("probabilities", "prediction")
    )
    graph.add("Softmax", value, axis=1, name=probabilities)
    best = graph.add("ArgMax", value, axis=1, keepdims=0)
    graph.add("Gather", np.array(schema.classes, object), best, name=prediction)
    inputs = [
        helper.make_tensor_value_info(
            name, TensorProto.STRING if kind == "category" else TensorProto.DOUBLE, ["rows"]
        )
        for name, kind in schema.kinds.items()
    ]
    outputs = [
        helper.make_tensor_value_info(prediction, TensorProto.STRING, ["rows"]),
        helper.make_tensor_value_info(probabilities, TensorProto.FLOAT, ["rows", layers.classes]),
    ]
    exported = helper.make_model(
        helper.make_graph(graph.nodes, schema.label, inputs, outputs, graph.constants),
        opset_imports=OPSETS,
        ir_version=IR_VERSION,
        producer_name="fedapp",
        producer_version=__version__,
    )
    helper.set_model_props(exported, {f"class {i}": name for i, name in enumerate(schema.classes)})
    onnx.checker.check_model(exported)
    return bytes(exported.SerializeToString())


def _encode(graph: _Graph, model: Model) -> str:
    """The steps of `Encoder.encode` and `Features`, with their constants."""
    schema, encoder = model.schema, Encoder(model.schema)
    blocks, codes = [], [_code(graph, category, model) for category in schema.categories]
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
    known = (*MISSING, *MAYBE_MISSING, "NaN", "NaT", *category.values)
    meanings = {text: text for text in known} | replacements(model.reading, category.name)
    table: dict[str, int] = {}
    for text, meaning in meanings.items():
        folded = category_key(text)
        spellings = [text, folded, text.upper(), text.title(), text.capitalize()]
        spellings += [f"{folded}.0"] if folded.lstrip("-").isdigit() else []
        table |= dict.fromkeys(spellings, position.get(category_key(meaning), -1))
    return graph.add(
        "LabelEncoder", category.name,
        keys_strings=list(table), values_int64s=list(table.values()), default_int64=-1,
    )  # fmt: skip
