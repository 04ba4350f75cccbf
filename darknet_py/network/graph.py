"""The network as a graph of typed nodes with inferred shapes. Building it validates the cfg."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from darknet_py.base.errors import (
    DarknetError,
    Problem,
    collect_errors,
    enforce_limit,
    suggest_match,
)
from darknet_py.network import layers, limits
from darknet_py.network.config import Config
from darknet_py.network.heads import HEAD_TYPES, Anchors, Head
from darknet_py.network.layers import (
    UNBOUNDED_ACTIVATIONS,
    ArrayShapes,
    Conv,
    Layer,
    Shape,
    ShapeError,
)
from darknet_py.network.section_reader import SectionReader
from darknet_py.network.settings import get_training_keys
from darknet_py.network.sizes import compute_strides, find_nearest_size

LAYER_TYPES: dict[str, type[Layer]] = {
    layer_type.section: layer_type
    for layer_type in (
        layers.Conv,
        layers.Connected,
        layers.MaxPool,
        layers.AvgPool,
        layers.Route,
        layers.Shortcut,
        layers.Sam,
        layers.ScaleChannels,
        layers.Upsample,
        layers.Reorg,
        layers.Reorg3d,
        layers.Dropout,
        layers.Softmax,
        layers.Cost,
        *HEAD_TYPES,
    )
}
ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "max": "maxpool",
    "avg": "avgpool",
    "conn": "connected",
    "soft": "softmax",
}
MAX_ERROR_COUNT = 100  # the number of layer errors that `check` lists per cfg
INPUT_INDEX = -1  # the layer index of the network's input, which layer 0 reads


class ShapeMismatchError(DarknetError):
    """Layer shapes are incompatible. They may be compatible at another input size."""


@dataclass(frozen=True)
class Node:
    index: int
    layer: Layer
    inputs: tuple[int, ...]
    shape: Shape
    arrays: ArrayShapes

    @property
    def is_affine(self) -> bool:
        """Whether the layer has a kernel and a bias, into which any batch norm can be folded."""
        return isinstance(self.layer, Conv | layers.Connected)

    @property
    def float_count(self) -> int:
        return sum(map(prod, self.arrays.values()))

    @property
    def parameter_count(self) -> int:
        """The trainable parameter count, which excludes batch norm's running mean and variance."""
        return self.float_count - 2 * self.arrays.get("mean", (0,))[0]

    @property
    def bflops(self) -> float:
        return 2 * prod(self.arrays.get("kernel", (0,))) * self.shape.h * self.shape.w / 1e9


@dataclass(frozen=True)
class Graph:
    config: Config
    input: Shape
    letter_box: bool
    nodes: tuple[Node, ...]
    problems: tuple[Problem, ...]

    @cached_property
    def heads(self) -> dict[int, Head]:
        """The detection heads by layer index, in cfg order."""
        return {node.index: node.layer for node in self.nodes if isinstance(node.layer, Head)}

    @cached_property
    def trainable_heads(self) -> dict[int, Head]:
        """The heads after the last layer with stopbackward=1, or all heads if none follows it."""
        stop_indices = [
            layer_index
            for layer_index in range(len(self.nodes))
            if self.get_section_reader(layer_index).read_integer("stopbackward", 0) == 1
        ]
        last_frozen_index = max(stop_indices, default=INPUT_INDEX)
        return {
            index: head for index, head in self.heads.items() if index - 1 > last_frozen_index
        } or self.heads

    @cached_property
    def softmax(self) -> Node | None:
        """A classifier's final [softmax] node, ignoring any [cost]; None for other networks."""
        nodes = [node for node in self.nodes if not isinstance(node.layer, layers.Cost)]
        is_last_softmax = nodes and isinstance(nodes[-1].layer, layers.Softmax)
        return nodes[-1] if is_last_softmax and not self.heads else None

    @property
    def outputs(self) -> list[Node]:
        return [self.nodes[index] for index in self.heads] or [self.nodes[-1]]

    @property
    def classes(self) -> int:
        """The class count of the heads, or the number of output values if there is no head."""
        return max(
            (head.classes for head in self.heads.values()), default=prod(self.nodes[-1].shape)
        )

    @property
    def box_count(self) -> int:
        """The number of boxes that the heads predict per image."""
        return sum(
            len(head.mask) * prod(self.nodes[index].shape.size)
            for index, head in self.heads.items()
        )

    @property
    def layers(self) -> list[Layer]:
        return [node.layer for node in self.nodes]

    @property
    def nms_beta(self) -> float | None:
        """The exponent of DIoU-NMS. As in Darknet, the last head's value applies to all heads."""
        return self.heads[max(self.heads)].nms_beta

    def get_pixel_anchors(self, index: int) -> Anchors:
        """Return all anchors that the head at layer `index` lists, in input pixels."""
        head = self.heads[index]
        unit_width, unit_height = head.get_anchor_unit(self.nodes[index].shape, self.input)
        return tuple((width * unit_width, height * unit_height) for width, height in head.anchors)

    def infer_input_shape(self, first_output: Shape) -> Shape:
        """Return the input shape for which the first output has the shape `first_output`."""
        node = self.outputs[0]
        if first_output.size == node.shape.size:
            return self.input
        stride_y, stride_x = compute_strides(self.layers)[node.index]
        return Shape(
            self.input.c, round(first_output.h * stride_y), round(first_output.w * stride_x)
        )

    @property
    def array_shapes(self) -> dict[int, ArrayShapes]:
        """The array shapes of each layer that has weights, by its index."""
        return {node.index: node.arrays for node in self.nodes if node.arrays}

    @property
    def float_count(self) -> int:
        return sum(node.float_count for node in self.nodes)

    @property
    def weights_bytes(self) -> int:
        return 20 + 4 * self.float_count

    @property
    def bflops(self) -> float:
        return sum(node.bflops for node in self.nodes)

    def get_section_reader(
        self, index: int = INPUT_INDEX, problems: list[Problem] | None = None
    ) -> SectionReader:
        """Return a reader of the section of layer `index`, or by default of [net]."""
        section = self.config.sections[index + 1]
        return SectionReader(self.config, section, [] if problems is None else problems)

    def resize_input(self, width: int, height: int) -> Graph:
        """Return the graph for an input of `width` x `height`, with the same array shapes."""
        if (width, height) == self.input.size:
            return self
        graph = build_graph(self.config.replace_size(width, height))
        if graph.float_count != self.float_count:
            message = f"the [connected] layer requires an input of {self.input.w}x{self.input.h}"
            raise DarknetError(self.config.source, message)
        return graph


def read_layers(config: Config, problems: list[Problem]) -> list[Layer]:
    """Parse each section after [net] as a layer, without validating the connections."""
    section_names = [ALIASES.get(section.name, section.name) for section in config.sections]
    if len(section_names) < 2 or section_names[0] != "net":
        raise DarknetError(config.format_location(1), "expected a [net] section followed by layers")
    enforce_limit(config.source, "layers", len(config.sections) - 1, limits.MAX_LAYERS)
    layer_list: list[Layer] = []
    errors: list[Problem] = []
    for section in config.sections[1:]:
        with collect_errors(errors):
            layer_list.append(_read_layer(SectionReader(config, section, problems)))
        if len(errors) == MAX_ERROR_COUNT:
            break
    problems.extend(errors)
    if errors:
        raise DarknetError(errors[0].where, errors[0].message, errors[0].hint)
    return layer_list


def _read_layer(reader: SectionReader) -> Layer:
    name = ALIASES.get(reader.section.name, reader.section.name)
    if name not in LAYER_TYPES:
        hint = f"supported layer types: {', '.join(LAYER_TYPES)}"
        hint = hint if name == "local_avgpool" else suggest_match(name, LAYER_TYPES, hint)
        raise reader.create_error("", f"[{name}] layers are not supported", hint)
    reader.reject_keys("dontload", "dontloadscales", "numload")
    layer = LAYER_TYPES[name].read(reader)
    reader.warn_unknown_keys(get_training_keys(name))
    return layer


def build_graph(config: Config, problems: list[Problem] | None = None) -> Graph:
    """Build and validate the graph of `config`.

    If `problems` is not None, warnings and errors are appended to it, and only errors that prevent
    building the graph are raised.
    """
    all_problems = [] if problems is None else problems
    all_problems.extend(config.problems)
    layer_list = read_layers(config, all_problems)
    net = SectionReader(config, config.sections[0], all_problems)
    width, height = (
        net.read_integer(key, 0, 1, limits.MAX_INPUT_SIDE) for key in ("width", "height")
    )
    input_shape = Shape(net.read_integer("channels", 0, minimum=1), height, width)
    letter_box = net.read_flag("letter_box")
    net.warn_unknown_keys(get_training_keys("net"))
    nearest_width, nearest_height = find_nearest_size(layer_list, width, height)
    size_hint = f"use width={nearest_width} and height={nearest_height}"
    try:
        nodes = _build_nodes(config, layer_list, input_shape)
    except ShapeMismatchError as error:
        hint = "check this layer's inputs, and their filters and strides"
        if _is_valid_input_shape(
            config, layer_list, Shape(input_shape.c, nearest_height, nearest_width)
        ):
            hint = f"{width}x{height} is an invalid input size for this network; {size_hint}"
        raise DarknetError(error.problem.where, error.problem.message, hint) from None
    if (nearest_width, nearest_height) != input_shape.size and any(
        isinstance(layer, Head) for layer in layer_list
    ):
        # A grid that extends past the input is still decoded as if it covered the input exactly.
        message = f"{width}x{height} is not a multiple of the stride, which shifts the boxes"
        net.add_warning("width", message, size_hint)
    graph = Graph(config, input_shape, letter_box, nodes, ())
    # These are not fatal here, because the network can still run.
    all_problems += [replace(problem, fatal=False) for problem in find_activation_problems(graph)]
    graph = replace(graph, problems=tuple(all_problems))
    mismatches = _check_heads(graph)
    if mismatches and problems is None:
        first_mismatch = mismatches[0]
        raise DarknetError(first_mismatch.where, first_mismatch.message, first_mismatch.hint)
    all_problems.extend(mismatches)
    return graph


def _build_nodes(config: Config, layer_list: list[Layer], input_shape: Shape) -> tuple[Node, ...]:
    shapes = {INPUT_INDEX: input_shape}
    nodes, float_count = [], 0
    for index, layer in enumerate(layer_list):
        reader = SectionReader(config, config.sections[index + 1], [])
        location = reader.format_location("layers" if "layers" in reader else "from")
        inputs = layer.resolve_inputs(index)
        for reference, source in zip(layer.get_references(), inputs, strict=True):
            if source not in shapes or (source == INPUT_INDEX and index > 0):
                hint = "a negative index is relative to this layer; others are absolute, from 0"
                raise DarknetError(
                    location, f"index {reference} refers to no layer before layer {index}", hint
                )
            if source != INPUT_INDEX and isinstance(layer_list[source], Head):
                hint = "after a head, add a [route] to an earlier layer"
                raise DarknetError(
                    location, f"layer {index} reads the head at layer {source}", hint
                )
        try:
            shapes[index] = layer.get_output_shape(*(shapes[source] for source in inputs))
        except ShapeError as error:
            raise ShapeMismatchError(
                location, f"layer {index} [{layer.section}]: {error}"
            ) from None
        nodes.append(
            Node(index, layer, inputs, shapes[index], layer.get_array_shapes(shapes[inputs[0]]))
        )
        float_count += nodes[-1].float_count
        location, hint = (
            reader.format_location("filters"),
            "check this layer's filters, size and stride",
        )
        enforce_limit(location, "parameters", float_count, limits.MAX_PARAMETERS, hint)
        enforce_limit(location, "output values", prod(shapes[index]), limits.MAX_LAYER_VALUES, hint)
    return tuple(nodes)


def _is_valid_input_shape(config: Config, layer_list: list[Layer], input_shape: Shape) -> bool:
    try:
        _build_nodes(config, layer_list, input_shape)
    except DarknetError:
        return False
    return True


def find_activation_problems(graph: Graph) -> list[Problem]:
    """Return a Problem for each convolution whose activation is not the one its head expects.

    A head reads its input as logits. Most activations clip the negative ones, which express a low
    probability.
    """
    problems = []
    for index, head in graph.heads.items():
        previous_layer = graph.nodes[index - 1].layer
        if (
            index
            and isinstance(previous_layer, Conv)
            and previous_layer.activation != head.input_activation
        ):
            message = f"activation={previous_layer.activation} distorts the input of the next head"
            is_trainable = (
                previous_layer.activation in UNBOUNDED_ACTIVATIONS and not head.new_coords
            )
            location, hint = (
                graph.get_section_reader(index - 1).format_location("activation"),
                f"set activation={head.input_activation}",
            )
            problems.append(Problem(location, message, hint, fatal=not is_trainable))
    return problems


def _check_heads(graph: Graph) -> list[Problem]:
    problems = []
    first_head = next(iter(graph.heads.values()), None)
    for index, head in graph.heads.items():
        channel_count = graph.nodes[index].shape.c
        if first_head and head.classes != first_head.classes:
            message = f"classes={head.classes}, but the first head has classes={first_head.classes}"
            hint = "`darknet-py cfg --classes N` sets every head and its filters"
            problems.append(
                Problem(
                    graph.get_section_reader(index).format_location("classes"),
                    message,
                    hint,
                    fatal=True,
                )
            )
        elif channel_count != head.channels:
            message = (
                f"layer {index - 1} outputs {channel_count} channels, "
                f"but the [{head.section}] after it needs "
                f"{head.channels} = {len(head.mask)} anchors x "
                f"({head.layout.classes.start} + {head.classes} classes)"
            )
            hint = f"set filters={head.channels}"
            if index == 0 or not isinstance(graph.nodes[index - 1].layer, Conv):
                hint = f"add a [convolutional] with filters={head.channels} before the head"
            problems.append(
                Problem(
                    graph.get_section_reader(index - 1).format_location("filters"),
                    message,
                    hint,
                    fatal=True,
                )
            )
    return problems
