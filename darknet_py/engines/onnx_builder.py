"""Construction of ONNX nodes by operator overloading, so that NumPy formulas build a graph."""

from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from darknet_py.network.layers import Shape

OPSET = 13  # old enough for TensorRT, OpenCV and embedded toolchains
type Dimensions = list[int | str]


class Builder:
    """Collects nodes, and implements the NumPy functions that yolo/box_coder.py calls on `xp`."""

    def __init__(self, has_dynamic_size: bool = False) -> None:
        self.has_dynamic_size = has_dynamic_size
        self.float_type: type = np.float32  # of the weights and scalars that are added next
        self.nodes: list[Any] = []
        self._node_numbers = count()
        self.constants: dict[str, np.ndarray] = {}
        self.weights: dict[str, np.ndarray] = {}

    def add_node(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> Value:
        """Add a node. An input is a Value, None for an omitted optional input, or a constant."""
        input_names = [self._register_input(value) for value in inputs]
        name = name or f"{op_type.lower()}_{next(self._node_numbers)}"
        self.nodes.append(helper.make_node(op_type, input_names, [name], name, **attributes))
        return Value(self, name)

    def add_node_with_outputs(
        self, op_type: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> list[Value]:
        first_output = self.add_node(op_type, *inputs, **attributes)
        names = [f"{first_output.name}_{index}" for index in range(1, output_count)]
        self.nodes[-1].output.extend(names)
        return [first_output, *(Value(self, name) for name in names)]

    def add_weight(self, name: str, array: np.ndarray) -> Value:
        self.weights[name] = array.astype(self.float_type, copy=False)
        return Value(self, name)

    def _register_input(self, value: Any) -> str:
        """Return the ONNX name of `value`. A constant is first added to `constants`."""
        if value is None or isinstance(value, Value):
            return value.name if value else ""
        # A list has shapes, axes or indices, a number is an operand, and an array keeps its type.
        array_type = np.int64 if isinstance(value, list) else self.float_type
        array = np.asarray(value, getattr(value, "dtype", array_type))
        self.constants[name := f"constant_{len(self.constants)}"] = array
        return name

    def exp(self, x: Value) -> Value:
        return self.add_node("Exp", x)

    def tanh(self, x: Value) -> Value:
        return self.add_node("Tanh", x)

    def amax(self, x: Value, axis: int, keepdims: bool) -> Value:
        return self.add_node("ReduceMax", x, axes=[axis], keepdims=int(keepdims))

    def expand_dims(self, x: Value, axis: int) -> Value:
        return self.add_node("Unsqueeze", x, [axis])

    def minimum(self, a: Value, b: Value) -> Value:
        return self.add_node("Min", a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.add_node("Max", a, b)

    def concatenate(self, values: list[Any], axis: int) -> Value:
        return self.add_node("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    def build_model(
        self,
        inputs: dict[str, Dimensions],
        outputs: dict[str, Dimensions],
        has_embedded_weights: bool = True,
    ) -> ModelProto:
        """Return the model. Without `has_embedded_weights`, weights are inputs and not copied."""
        if not has_embedded_weights:
            inputs = inputs | {name: list(array.shape) for name, array in self.weights.items()}
        value_infos = [
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes[name])
                for name in shapes
            ]
            for shapes in (inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, "darknet", value_infos[0], value_infos[1])
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model_gen_version(
            graph, opset_imports=opsets, producer_name="darknet_py"
        )
        for name, array in (
            self.constants | (self.weights if has_embedded_weights else {})
        ).items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model


class Value:
    """The output of a node."""

    __array_ufunc__ = None  # so that `array * value` dispatches to __rmul__

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.add_node, self.name = builder, builder.add_node, name
        self.shape: tuple[Any, ...] = ()  # set only by a reshape

    def __add__(self, other: Any) -> Value:
        return self.add_node("Add", self, other)

    def __sub__(self, other: Any) -> Value:
        return self.add_node("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.add_node("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self.add_node("Mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.add_node("Div", self, other)

    def __floordiv__(self, divisor: int) -> Value:
        """Divide this integer, such as a dynamic size, by `divisor`."""
        return self.add_node("Div", self, [divisor])

    def __pow__(self, exponent: float) -> Value:
        return self.add_node("Pow", self, exponent)

    def __gt__(self, other: Any) -> Value:
        return self.add_node("Greater", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __getitem__(self, index: tuple[Any, ...]) -> Value:
        """Slice the leading axes, or the trailing axes if `index` starts with `...`."""
        if isinstance(index[-1], int):
            return self.add_node("Gather", self, np.int64(index[-1]), axis=-1)
        if (last := index[-1]).step and index[0] is ...:  # NCNN has no strided slice
            columns = range(last.start, last.stop, last.step)
            return self.builder.concatenate([self[..., i : i + 1] for i in columns], -1)
        slices = index[1:] if index[0] is ... else index
        first_axis = -len(slices) if index[0] is ... else 0
        axes = [
            axis for axis, axis_slice in enumerate(slices, first_axis) if axis_slice != slice(None)
        ]
        bounds = [slices[axis].indices(2**31 - 1) for axis in axes]
        starts, ends, steps = map(list, zip(*bounds, strict=True))
        return self.add_node("Slice", self, starts, ends, axes, steps)

    def reshape(self, *shape: int | Value) -> Value:
        """Reshape to `shape`. As in ONNX, 0 copies the input's dimension, here the batch size."""
        sizes = [size if isinstance(size, Value) else [size] for size in shape]
        is_dynamic = any(isinstance(size, Value) for size in shape)
        result = self.add_node(
            "Reshape", self, self.builder.concatenate(sizes, 0) if is_dynamic else list(shape)
        )
        result.shape = shape
        return result

    def get_size(self, axis: int) -> Value:
        """Return the size of `axis` at inference time, as one int64."""
        return self.add_node("Gather", self.add_node("Shape", self), [axis])

    def get_map_shape(self, static_shape: Shape) -> Shape:
        """Return `static_shape`, with Values as its height and width if the size is dynamic."""
        if not self.builder.has_dynamic_size:
            return static_shape
        return static_shape._replace(h=self.get_size(2), w=self.get_size(3))  # type: ignore[arg-type]

    def astype(self, dtype: type) -> Value:
        return self.add_node("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def swapaxes(self, axis1: int, axis2: int) -> Value:
        axes = list(range(len(self.shape)))
        axes[axis1], axes[axis2] = axis2, axis1
        return self.transpose(*axes)

    def transpose(self, *axes: int) -> Value:
        return self.add_node("Transpose", self, perm=axes)

    def clip(self, min: float = -3e38, max: float = 3e38) -> Value:
        return self.add_node("Clip", self, min, max)

    def sum(self, axis: int, keepdims: bool) -> Value:
        """Sum these values, which must not be negative."""
        # pnnx drops the axes input of ReduceSum, so that NCNN would sum over all axes.
        return self.add_node("ReduceL1", self, axes=[axis], keepdims=int(keepdims))

    def mean(self, axis: int, keepdims: bool) -> Value:
        return self.add_node("ReduceMean", self, axes=[axis], keepdims=int(keepdims))

    def assign_name(self, name: str) -> Value:
        return self.add_node("Identity", self, name=name)
