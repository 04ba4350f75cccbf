"""One frozen dataclass per layer type, with its keys, defaults, output shape and array shapes."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple, Self

from darknet_py.network.section_reader import SectionReader

BATCH_NORM_EPS = 1e-5
ACTIVATIONS = (
    "leaky",
    "linear",
    "logistic",
    "mish",
    "swish",
    "relu",
    "relu6",
    "elu",
    "selu",
    "gelu",
    "tanh",
    "hard_mish",
    "ramp",
    "relie",
    "loggy",
    "hardtan",
)
UNBOUNDED_ACTIVATIONS = ("linear", "leaky", "relie", "ramp")
type ArrayShapes = dict[str, tuple[int, ...]]


class Shape(NamedTuple):
    c: int
    h: int
    w: int

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), the order that users and OpenCV use."""
        return self.w, self.h

    def __str__(self) -> str:
        return f"{self.w}x{self.h}x{self.c}"


class ShapeError(Exception):
    """A layer's input shapes are invalid. The graph builder adds the location."""


@dataclass(frozen=True)
class Layer:
    section: ClassVar[str]

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        return cls()

    def get_references(self) -> tuple[int, ...]:
        """Return the indices of the input layers as in the cfg, where negative is relative."""
        return (-1,)

    def resolve_inputs(self, index: int) -> tuple[int, ...]:
        """Return the absolute input indices of the layer at `index`. The input image is -1."""
        return tuple(source + index if source < 0 else source for source in self.get_references())

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        return x

    def get_stride(self) -> tuple[float, float]:
        """Return the (y, x) distance between adjacent output cells, in input cells."""
        return 1, 1

    def get_array_shapes(self, x: Shape) -> ArrayShapes:
        """Return the array shapes for input shape `x`, in the order of a .weights file."""
        return {}


@dataclass(frozen=True)
class Conv(Layer):
    """Convolution, then batch norm or a bias, then the activation."""

    section = "convolutional"
    filters: int
    size: int
    stride: tuple[int, int]  # y, x
    padding: int  # pixels on each side
    dilation: int
    groups: int
    batch_normalize: bool
    activation: str

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("antialiasing", "xnor", "binary", "bin_output", "flipped", "coordconv")
        reader.reject_keys("sway", "rotate", "stretch", "stretch_sway")
        reader.reject_keys("share_index", neutral="")
        size = reader.read_integer("size", 1, minimum=1)
        dilation = reader.read_integer("dilation", 1, minimum=1, maximum=1000)
        dilation = dilation if size > 1 else 1
        padding = reader.read_integer("padding", 0, maximum=1000)
        return cls(
            filters=reader.read_integer("filters", 1, minimum=1),
            size=size,
            stride=_read_stride(reader),
            padding=(size // 2 if reader.read_flag("pad") else padding) * dilation,
            dilation=dilation,
            groups=reader.read_integer("groups", 1, minimum=1),
            batch_normalize=reader.read_flag("batch_normalize") | reader.read_flag("cbn"),
            activation=_read_activation(reader, "logistic"),
        )

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        if x.c % self.groups or self.filters % self.groups:
            raise ShapeError(
                f"groups={self.groups} must divide both the {x.c} input channels "
                f"and filters={self.filters}"
            )
        if self.dilation > 1 and 2 * self.padding != self.dilation * (self.size - 1):
            raise ShapeError("dilation is supported only with pad=1 and an odd size")
        window_size = self.dilation * (self.size - 1) + 1
        return Shape(
            self.filters, *_count_window_positions(x, window_size, self.stride, 2 * self.padding)
        )

    def get_stride(self) -> tuple[float, float]:
        return self.stride

    def get_array_shapes(self, x: Shape) -> ArrayShapes:
        vectors = ("bias", "scale", "mean", "variance") if self.batch_normalize else ("bias",)
        kernel = (self.filters, x.c // self.groups, self.size, self.size)
        return {**dict.fromkeys(vectors, (self.filters,)), "kernel": kernel}


@dataclass(frozen=True)
class Connected(Layer):
    """A fully connected layer over the flattened input."""

    section = "connected"
    output: int
    batch_normalize: bool
    activation: str

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        activation = _read_activation(reader, "logistic")
        return cls(
            reader.read_integer("output", 1, minimum=1),
            reader.read_flag("batch_normalize"),
            activation,
        )

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        return Shape(self.output, 1, 1)

    def get_array_shapes(self, x: Shape) -> ArrayShapes:
        batch_norm_names = ("scale", "mean", "variance") if self.batch_normalize else ()
        vector_shape = (self.output,)
        return {
            "bias": vector_shape,
            "kernel": (self.output, prod(x)),
            **dict.fromkeys(batch_norm_names, vector_shape),
        }


@dataclass(frozen=True)
class MaxPool(Layer):
    section = "maxpool"
    size: int
    stride: tuple[int, int]  # y, x
    padding_before: int  # cells of -inf padding on the left and top
    padding_after: int  # cells of -inf padding on the right and bottom

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("maxpool_depth", "antialiasing", "maxpool_zero_nonmax")
        size = reader.read_integer(
            "size", reader.read_integer("stride", 1, minimum=1), minimum=1, maximum=1000
        )
        padding = reader.read_integer("padding", size - 1, maximum=2 * (size - 1))
        return cls(size, _read_stride(reader), padding // 2, padding - padding // 2)

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        return Shape(
            x.c,
            *_count_window_positions(
                x, self.size, self.stride, self.padding_before + self.padding_after
            ),
        )

    def get_stride(self) -> tuple[float, float]:
        return self.stride

    def compute_overhang(self, height: int, width: int) -> tuple[int, int]:
        """Return how many rows and columns of the `after` padding a window covers, often 0."""
        _, row_count, column_count = self.get_output_shape(Shape(1, height, width))
        bottom = (row_count - 1) * self.stride[0] + self.size - self.padding_before - height
        right = (column_count - 1) * self.stride[1] + self.size - self.padding_before - width
        return max(bottom, 0), max(right, 0)


@dataclass(frozen=True)
class AvgPool(Layer):
    """Global average pooling: the mean of each channel."""

    section = "avgpool"

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        return Shape(x.c, 1, 1)


@dataclass(frozen=True)
class Route(Layer):
    """Concatenates earlier layers by channel, after taking one of `groups` slices from each."""

    section = "route"
    layers: tuple[int, ...]
    groups: int
    group_id: int

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        groups = reader.read_integer("groups", 1, minimum=1)
        return cls(
            reader.read_references("layers"),
            groups,
            reader.read_integer("group_id", 0, maximum=groups - 1),
        )

    def get_references(self) -> tuple[int, ...]:
        return self.layers

    def get_channel_slice(self, channel_count: int) -> slice:
        group_size = channel_count // self.groups
        return slice(self.group_id * group_size, (self.group_id + 1) * group_size)

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        for shape in (x, *other_shapes):
            if shape.size != x.size:
                raise ShapeError(
                    f"cannot concatenate feature maps of different sizes, {x} and {shape}"
                )
            if shape.c % self.groups:
                raise ShapeError(f"groups={self.groups} does not divide {shape.c} channels")
        return x._replace(c=sum(shape.c for shape in (x, *other_shapes)) // self.groups)


@dataclass(frozen=True)
class Shortcut(Layer):
    """Adds earlier layers to the previous one, on the channels that both have.

    A larger feature map is subsampled, as the original Darknet does in its ResNets.
    """

    section = "shortcut"
    source_indices: tuple[int, ...]
    activation: str

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("weights_type", "weights_normalization", neutral="none")
        reader.reject_keys("alpha", "beta", neutral="1")
        return cls(reader.read_references("from"), _read_activation(reader, "linear"))

    def get_references(self) -> tuple[int, ...]:
        return (-1, *self.source_indices)

    @staticmethod
    def get_overlap_slices(x: Shape, other_shape: Shape) -> tuple[slice, slice, slice]:
        """Return the channel, row and column slices of `other_shape` that are added to `x`."""
        step = other_shape.w // x.w
        return (
            slice(0, min(x.c, other_shape.c)),
            slice(0, x.h * step, step),
            slice(0, x.w * step, step),
        )

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        for other_shape in other_shapes:
            if other_shape.w < x.w or other_shape.w // x.w != other_shape.h // x.h:
                raise ShapeError(
                    f"cannot add a feature map of shape {other_shape} to one of shape {x}"
                )
        return x


@dataclass(frozen=True)
class Sam(Layer):
    """Spatial attention: the elementwise product of an earlier layer and the previous one."""

    section = "sam"
    source_index: int
    activation: str

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        return cls(reader.read_references("from")[0], _read_activation(reader, "linear"))

    def get_references(self) -> tuple[int, ...]:
        return (self.source_index, -1)

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        if other_shapes[0] != x:
            raise ShapeError(f"cannot multiply feature maps of shapes {x} and {other_shapes[0]}")
        return x


@dataclass(frozen=True)
class ScaleChannels(Sam):
    """Like [sam], with one factor per channel, or per cell if `scale_wh` is set."""

    section = "scale_channels"
    scale_wh: bool = False

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        product = Sam.read(reader)
        return cls(product.source_index, product.activation, reader.read_flag("scale_wh"))

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        expected_shape = x._replace(c=1) if self.scale_wh else Shape(x.c, 1, 1)
        if other_shapes[0] != expected_shape:
            raise ShapeError(
                f"expected factors of shape {expected_shape} for a {x} input, got {other_shapes[0]}"
            )
        return x


@dataclass(frozen=True)
class Upsample(Layer):
    """Nearest-neighbour upsampling, multiplied by `scale`."""

    section = "upsample"
    stride: int
    scale: float

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        return cls(reader.read_integer("stride", 2, minimum=1), reader.read_number("scale", 1))

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        return Shape(x.c, x.h * self.stride, x.w * self.stride)

    def get_stride(self) -> tuple[float, float]:
        return 1 / self.stride, 1 / self.stride


@dataclass(frozen=True)
class Reorg3d(Layer):
    """Space-to-depth on blocks of `stride` x `stride` cells: view, permute, view."""

    section = "reorg3d"
    permutation: ClassVar = (0, 3, 5, 1, 2, 4)  # of the batch axis and the five view axes
    stride: int

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("reverse", "flatten", "extra")
        return cls(reader.read_integer("stride", 1, minimum=1))

    def get_view_shape(self, x: Shape) -> tuple[int, ...]:
        return (x.c, x.h // self.stride, self.stride, x.w // self.stride, self.stride)

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        if x.h % self.stride or x.w % self.stride or prod(self.get_view_shape(x)) != prod(x):
            raise ShapeError(f"stride={self.stride} does not divide the input shape {x}")
        return Shape(x.c * self.stride**2, x.h // self.stride, x.w // self.stride)

    def get_stride(self) -> tuple[float, float]:
        return self.stride, self.stride


@dataclass(frozen=True)
class Reorg(Reorg3d):
    """YOLOv2's version, which shuffles values across channels as well."""

    section = "reorg"

    def get_view_shape(self, x: Shape) -> tuple[int, ...]:
        return (x.c // self.stride**2, x.h, self.stride, x.w, self.stride)


@dataclass(frozen=True)
class Dropout(Layer):
    section = "dropout"
    probability: float

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        return cls(reader.read_number("probability", 0.2, minimum=0, maximum=1))


@dataclass(frozen=True)
class Softmax(Layer):
    """Softmax over the flattened input, in `groups` slices of equal length."""

    section = "softmax"
    groups: int
    temperature: float

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("tree", "spatial")
        return cls(
            reader.read_integer("groups", 1, minimum=1),
            reader.read_number("temperature", 1, minimum=1e-6),
        )

    def get_output_shape(self, x: Shape, *other_shapes: Shape) -> Shape:
        if prod(x) % self.groups:
            raise ShapeError(f"groups={self.groups} does not divide {prod(x)} values")
        return x


@dataclass(frozen=True)
class Cost(Layer):
    """A classifier's training loss. Its output is its input."""

    section = "cost"


def _read_activation(reader: SectionReader, default: str) -> str:
    # Suggest only these: a near match of another is a different function (hardswish, hard_mish).
    return reader.read_choice(
        "activation", default, ACTIVATIONS, suggested=("leaky", "linear", "logistic")
    )


def _read_stride(reader: SectionReader) -> tuple[int, int]:
    stride = reader.read_integer("stride", 1, minimum=1)
    return reader.read_integer("stride_y", stride, minimum=1), reader.read_integer(
        "stride_x", stride, minimum=1
    )


def _count_window_positions(
    x: Shape, window: int, stride: tuple[int, int], padding: int
) -> tuple[int, int]:
    """Return the row and column counts of the positions of `window` on input shape `x`."""
    if min(x.h, x.w) + padding < window:
        raise ShapeError(f"window size {window} exceeds the input shape {x}")
    return (x.h + padding - window) // stride[0] + 1, (x.w + padding - window) // stride[1] + 1
