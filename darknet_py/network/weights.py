"""The .weights format: a header, then raw float32 arrays in graph order."""

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np

from darknet_py.base.atomic_write import write_atomically
from darknet_py.base.errors import DarknetError, log
from darknet_py.base.files import PathLike, reject_placeholder, translate_os_errors
from darknet_py.network.file_types import detect_file_type
from darknet_py.network.graph import Graph
from darknet_py.network.layers import BATCH_NORM_EPS
from darknet_py.network.weights_matcher import (
    count_stored_layers,
    explain_size_mismatch,
    find_matching_graph,
)

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Header:
    major: int = 0
    minor: int = 2
    revision: int = 0
    seen: int = 0  # images trained on; 32 bits wide before version 0.2

    @property
    def layout(self) -> struct.Struct:
        return struct.Struct("<3iQ" if 10 * self.major + self.minor >= 2 else "<3iI")

    def pack_bytes(self) -> bytes:
        return self.layout.pack(self.major, self.minor, self.revision, self.seen)


@dataclass(frozen=True)
class Weights:
    """Named arrays by layer index, both in file order. A backbone has only the first layers."""

    layers: dict[int, Arrays]
    header: Header = field(default_factory=Header)

    @property
    def array_shapes(self) -> dict[int, dict[str, tuple[int, ...]]]:
        return {
            index: {name: array.shape for name, array in arrays.items()}
            for index, arrays in self.layers.items()
        }

    def iterate_chunks(self) -> Iterator[bytes | memoryview]:
        yield self.header.pack_bytes()
        for arrays in self.layers.values():
            yield from (np.ascontiguousarray(array, "<f4").data for array in arrays.values())

    def compute_sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.iterate_chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def copy(self) -> Weights:
        layers = {
            index: {name: array.copy() for name, array in arrays.items()}
            for index, arrays in self.layers.items()
        }
        return Weights(layers, self.header)

    def convert_from_eps(self, eps: float) -> Weights:
        """Return a copy that under Darknet's batch norm epsilon equals these under `eps`."""
        converted = self.copy()
        for arrays in converted.layers.values():
            if "variance" in arrays:
                arrays["variance"] += np.float32(eps - BATCH_NORM_EPS)
        return converted

    def save(self, path: PathLike) -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(self.iterate_chunks())

    def check_values(self, location: object) -> None:
        for index, arrays in self.layers.items():
            is_finite = all(np.isfinite(array).all() for array in arrays.values())
            if not is_finite or (
                "variance" in arrays and arrays["variance"].min() <= -BATCH_NORM_EPS
            ):
                raise DarknetError(
                    location,
                    f"layer {index} contains "
                    f"{'a negative variance' if is_finite else 'NaN or infinity'}",
                    "the training diverged, or these weights are for another cfg; "
                    "use an earlier checkpoint",
                )


def fold_batch_norm(arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel and bias of the layer in `arrays`, with its batch norm folded in."""
    kernel, bias = arrays["kernel"], arrays["bias"]
    if "scale" not in arrays:
        return kernel.copy(), bias.copy()  # a view would keep the entire file in memory
    factor = arrays["scale"] / np.sqrt(arrays["variance"].astype(np.float64) + BATCH_NORM_EPS)
    filter_factors = factor.astype(np.float32).reshape(-1, *[1] * (kernel.ndim - 1))
    return kernel * filter_factors, (bias - arrays["mean"] * factor).astype(np.float32)


def read_weights(path: PathLike, graph: Graph, partial: bool = False) -> Weights:
    """Read the weights of `graph`. With `partial`, the file may have only its leading layers."""
    path = Path(path)
    header, float_count = _read_header(path)
    offset = header.layout.size
    if offset == 16 and float_count == graph.float_count + 1:
        log.warning(
            "%s: the header has 20 bytes but its version implies 16, as PyTorch-YOLOv3 writes it; "
            "`darknet-py convert` saves a copy that Darknet can read",
            path,
        )
        header, offset, float_count = Header(seen=header.seen), 20, graph.float_count
    if float_count != graph.float_count and not (
        partial and count_stored_layers(graph, float_count)
    ):
        raise DarknetError(
            path,
            f"the file has {path.stat().st_size:,} bytes, but {graph.config.source} "
            f"requires {offset + 4 * graph.float_count:,}",
            explain_size_mismatch(graph, float_count),
        )
    with translate_os_errors(path):
        values = np.fromfile(path, "<f4", offset=offset)
    layers: dict[int, Arrays] = {}
    start = 0
    for node in graph.nodes:
        if start == len(values):  # a backbone ends here
            break
        for name, shape in node.arrays.items():
            end = start + prod(shape)
            layers.setdefault(node.index, {})[name] = values[start:end].reshape(shape)
            start = end
    weights = Weights(layers, header)
    weights.check_values(path)
    return weights


def read_related_weights(path: PathLike, graph: Graph) -> tuple[Graph, Weights]:
    """Read weights for `graph`, its backbone, another class count or a bundled network.

    Return the graph that matches the file, and the weights.
    """
    float_count = _read_header(Path(path))[1]
    if not count_stored_layers(graph, float_count):
        graph = find_matching_graph(graph, float_count) or graph
    return graph, read_weights(path, graph, partial=True)


def _read_header(path: Path) -> tuple[Header, float]:
    """Return the header and the float count after it, fractional if a float is truncated."""
    with translate_os_errors(path), path.open("rb") as file:
        prefix, file_size = file.read(200), path.stat().st_size
    reject_placeholder(path, prefix)
    if file_size < 20:
        raise DarknetError(
            path, f"the file has only {file_size} bytes", "download or copy it again"
        )
    version = struct.unpack_from("<3i", prefix)
    if not all(0 <= number < 1000 for number in version):
        message = f"invalid .weights header; the file is {detect_file_type(path)}"
        raise DarknetError(
            path, message, "`darknet-py convert` creates a .weights file from a PyTorch file"
        )
    layout = Header(*version).layout
    float_count, remainder = divmod(file_size - layout.size, 4)
    return Header(*layout.unpack_from(prefix)), float_count + remainder / 4
