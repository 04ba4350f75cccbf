"""Parsing of input sizes, and rounding to a multiple of a network's strides."""

import re
from collections.abc import Iterable
from math import lcm

from darknet_py.base.errors import DarknetError
from darknet_py.network import limits
from darknet_py.network.layers import Layer

type Size = int | str | tuple[int, int]


def parse_size(size: Size) -> tuple[int, int]:
    """Return (width, height) from 416, "416", "608x352" or (608, 352)."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if not (match := re.fullmatch(r"([1-9]\d{0,8})(?:[x×,]([1-9]\d{0,8}))?", text.lower())):
        raise DarknetError(
            "size",
            f"expected N or WIDTHxHEIGHT, got {text!r}",
            "write 416, or 608x352 (width first)",
        )
    return int(match[1]), int(match[2] or match[1])


def compute_strides(layers: list[Layer]) -> list[tuple[float, float]]:
    """Return each layer's cumulative (y, x) stride, in input pixels."""
    strides: dict[int, tuple[float, float]] = {}
    for index, layer in enumerate(layers):
        input_stride_y, input_stride_x = strides.get(layer.resolve_inputs(index)[0], (1, 1))
        stride_y, stride_x = layer.get_stride()
        strides[index] = (
            min(input_stride_y * stride_y, limits.MAX_INPUT_SIDE),
            min(input_stride_x * stride_x, limits.MAX_INPUT_SIDE),
        )
    return list(strides.values())


def find_nearest_size(
    layers: list[Layer], width: float, height: float, step: int = 1
) -> tuple[int, int]:
    """Round `width` and `height` to multiples of `step` and of every layer's stride."""

    def round_side(side: float, layer_strides: Iterable[float]) -> int:
        multiple = lcm(step, *(max(1, round(stride)) for stride in layer_strides))
        return max(1, round(side / multiple)) * multiple

    strides_y, strides_x = zip(*compute_strides(layers), strict=True)
    return round_side(width, strides_x), round_side(height, strides_y)
