"""Rewrites an OpenVINO model's wide 3x3 convolutions by Winograd's method, which it lacks on x86.

A 4x4 tile of outputs costs 144 multiplications for each pair of channels. Transformed, it costs 36:

    tile = output_transform @ ((kernel_transform @ kernel) * (input_transform @ patch))

Summed over the channels, each of those 36 products is a matrix product, which runs at full speed.
See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015).
"""

from math import ceil, gcd
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from darknet_py.engines.openvino_runtime import ops, ov

# The points at which polynomials are evaluated, by tile size. These minimize bf16 rounding error.
INTERPOLATION_POINTS = {4: (0, 0.75, -0.75, 1.5, -1.5), 2: (0, 1, -1)}
MIN_TILE_COUNT = 36  # with fewer tiles, reading the larger kernels takes longer than applying them
MIN_WIDTH = 32  # of input x output / (input + output) channels: the saving over the transform cost
MIN_FLOPS = 0.1e9  # in a smaller layer, the overhead of its five operations exceeds the saving
BLOCK_SIZE = 32  # output channels per block of the fp32 kernel; with AVX2, 64 is 20% slower


def rewrite_convolutions(network: Any, precision: str) -> None:
    """Replace, in place, the convolutions that become faster. `precision` is fp32 or bf16."""
    nodes = [node for node in network.get_ordered_ops() if node.get_type_name() == "Convolution"]
    while nodes:
        node = nodes.pop()  # so that its kernel is freed as soon as it is replaced
        if tile_size := _choose_tile_size(node):
            x, kernel = node.input_values()
            result = _convolve_tiles(x, kernel.get_node().data, tile_size, precision)
            node.output(0).replace(result.output(0))


def _choose_tile_size(node: Any) -> int | None:
    x, kernel = node.input_values()
    (_, _, h, w), (output_channels, input_channels, *kernel_size) = x.shape, kernel.shape
    attributes = node.get_attributes()
    has_unit_geometry = all(
        attributes[key] == [1, 1] for key in ("strides", "dilations", "pads_begin", "pads_end")
    )
    # Other tools may have modified an ONNX file.
    is_fp32_constant = (
        kernel.get_node().get_type_name() == "Constant" and kernel.element_type == ov.Type.f32
    )
    if (
        kernel_size != [3, 3]
        or not has_unit_geometry
        or not is_fp32_constant
        or output_channels % 16
    ):
        return None
    is_wide = input_channels * output_channels >= MIN_WIDTH * (input_channels + output_channels)
    if not is_wide or 2 * 9 * input_channels * output_channels * h * w < MIN_FLOPS:
        return None
    return next(
        (
            tile_size
            for tile_size in INTERPOLATION_POINTS
            if ceil(h / tile_size) * ceil(w / tile_size) >= MIN_TILE_COUNT
        ),
        None,
    )


def _compute_transforms(tile_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input, kernel and output transforms, for operands flattened in row-major order."""

    def build_evaluation_matrix(term_count: int) -> np.ndarray:
        """Return the map from a polynomial's coefficients to its values at the points and at ∞."""
        return np.vstack(
            [
                np.vander(INTERPOLATION_POINTS[tile_size], term_count, increasing=True),
                np.eye(term_count)[-1],
            ]
        )

    input_1d, kernel_1d, output_1d = (
        np.linalg.inv(build_evaluation_matrix(tile_size + 2)).T,
        build_evaluation_matrix(3),
        build_evaluation_matrix(tile_size).T,
    )
    # Fractions such as 1/3 move to the kernel transform, which is applied once and in fp32.
    scale = np.append(input_1d[:-1, tile_size], 1)[:, None]
    input_1d, kernel_1d = input_1d / scale, kernel_1d * scale
    input_2d, kernel_2d, output_2d = (
        np.kron(matrix, matrix).astype(np.float32) for matrix in (input_1d, kernel_1d, output_1d)
    )
    return input_2d, kernel_2d, output_2d


def _convolve_tiles(x: Any, kernel: np.ndarray, tile_size: int, precision: str) -> Any:
    """Convolve the (1, input_channels, H, W) map `x` to (1, output_channels, H, W)."""
    (_, input_channels, h, w), output_channels, product_count = (
        x.shape,
        len(kernel),
        (tile_size + 2) ** 2,
    )
    input_transform, kernel_transform, output_transform = _compute_transforms(tile_size)
    weights = _transform_kernel(kernel, kernel_transform, precision)
    element_type = weights.get_element_type()
    block_size = output_channels if precision == "bf16" else gcd(output_channels, BLOCK_SIZE)
    patch_indices, tile_indices = _compute_gather_indices(
        h, w, tile_size, output_channels // block_size
    )

    # Between two convolutions the transposes cancel: OpenVINO keeps its maps channels-last.
    y = _add_reshape(
        ops.convert(ops.transpose(x, [0, 2, 3, 1]), element_type), h * w, input_channels
    )
    y = _add_matmul(
        ops.convert(input_transform, element_type),
        _add_reshape(ops.gather(y, patch_indices, 0), product_count, -1),
    )
    if precision == "bf16":
        y = ops.matmul(_add_reshape(y, product_count, -1, input_channels), weights, False, True)
    else:
        y = _add_matmul(_add_reshape(y, product_count, 1, -1, input_channels), weights)
    y = _add_matmul(ops.convert(output_transform, element_type), _add_reshape(y, product_count, -1))
    y = _add_reshape(
        ops.gather(_add_reshape(y, -1, block_size), tile_indices, 0), 1, h, w, output_channels
    )
    return _add_identity_convolution(ops.transpose(ops.convert(y, ov.Type.f32), [0, 3, 1, 2]))


def _transform_kernel(kernel: np.ndarray, kernel_transform: np.ndarray, precision: str) -> Any:
    """Return the transformed `kernel` as a constant.

    Its shape is (products, output_channels, input_channels) in bf16, and (products, blocks,
    input_channels, block_size) in fp32. OpenVINO keeps a second, packed copy of 3-D weights. In
    fp32, blocks are equally fast without that copy.
    """
    (output_channels, input_channels, *_), product_count = kernel.shape, len(kernel_transform)
    block_size = gcd(output_channels, BLOCK_SIZE)
    if precision == "bf16":
        tensor = ov.Tensor(ov.Type.bf16, [product_count, output_channels, input_channels])
        blocks = tensor.data.view(bfloat16).reshape(product_count, -1, block_size, input_channels)
    else:
        tensor = ov.Tensor(
            ov.Type.f32, [product_count, output_channels // block_size, input_channels, block_size]
        )
        blocks = tensor.data.swapaxes(2, 3)
    # Each block fits the CPU cache.
    for block_index, block in enumerate(kernel.reshape(-1, block_size * input_channels, 9)):
        blocks[:, block_index] = (kernel_transform @ block.T).reshape(
            product_count, block_size, input_channels
        )
    return ov.op.Constant(tensor, shared_memory=True)


def _add_identity_convolution(x: Any) -> Any:
    """Pass `x` through a depthwise 1x1 convolution that multiplies by 1.

    OpenVINO fuses the bias and the activation into it, and keeps the layout channels-last. After a
    bare transpose, each of those is a separate pass over the map, and so is each change of layout.
    """
    ones = np.ones((x.shape[1], 1, 1, 1, 1), np.float32)
    return ops.group_convolution(x, ones, [1, 1], [0, 0], [0, 0], [1, 1])


def _add_matmul(a: Any, b: Any) -> Any:
    return ops.matmul(a, b, False, False)


def _add_reshape(value: Any, *shape: int) -> Any:
    return ops.reshape(value, list(shape), False)


def _compute_gather_indices(
    h: int, w: int, tile_size: int, block_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that split a map into overlapping patches, and those that merge tiles."""
    tile_counts = ceil(h / tile_size), ceil(w / tile_size)
    y, x, row, column = np.indices((tile_size + 2, tile_size + 2, *tile_counts))
    y, x = row * tile_size + y - 1, column * tile_size + x - 1
    is_inside = (y >= 0) & (y < h) & (x >= 0) & (x < w)
    # Gather returns zeros for an out-of-range index, which implements the padding.
    patch_indices = np.where(is_inside, y * w + x, h * w)
    y, x, block_index = np.indices((h, w, block_count))
    multi_index = y % tile_size, x % tile_size, block_index, y // tile_size, x // tile_size
    tile_indices = np.ravel_multi_index(
        multi_index, (tile_size, tile_size, block_count, *tile_counts)
    )
    return patch_indices.ravel().astype(np.int32), tile_indices.ravel().astype(np.int32)
