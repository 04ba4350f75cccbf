"""The metadata in exported ONNX and OpenVINO IR files, which allows them to be a MODEL."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import (
    MALFORMED_JSON_ERRORS,
    check_format_version,
    compute_sha256,
    parse_record,
    translate_os_errors,
)
from darknet_py.models.names import Names, clean_names
from darknet_py.models.training_metadata import TrainingMetadata
from darknet_py.network.config import Config
from darknet_py.network.file_types import FileType, detect_file_type
from darknet_py.network.graph import read_layers
from darknet_py.network.sizes import find_nearest_size

FORMAT = 1
WEIGHTS_HASH_KEY, BIN_HASH_KEY = "weights_sha256", "bin_sha256"


def create_description(model: Any, layout: str, has_dynamic_size: bool) -> dict[str, str]:
    """Return the metadata of an export of the `Model`. OpenVINO copies it from ONNX to its IR."""
    graph = model.graph
    description = {
        "darknet_py_format": str(FORMAT),
        "cfg": graph.config.text.encode("utf-8", "replace").decode().replace("\0", " "),
        "names": json.dumps(list(model.names or ()), ensure_ascii=False),
        "width": str(graph.input.w),
        "height": str(graph.input.h),
        "resize": "letterbox" if graph.letter_box else "stretch",
        "input": "NCHW, RGB, 0..1",
        "layout": layout,
        "training": json.dumps(model.training_metadata.to_dict()),
        WEIGHTS_HASH_KEY: model.read_weights().compute_sha256(),
    }
    if layout in ("centres", "nms"):  # the layouts that Ultralytics expects; it reads these keys
        network_stride = math.lcm(*find_nearest_size(graph.layers, 1, 1))
        description |= {
            "task": "detect",
            "imgsz": str([graph.input.h, graph.input.w]),
            # Ultralytics rounds the size up to a multiple of this.
            "stride": str(network_stride if has_dynamic_size else math.gcd(32, *graph.input.size)),
            "batch": "1",
            "channels": str(graph.input.c),
            "args": str({"nms": layout == "nms", "dynamic": has_dynamic_size}),
        }
    return description


def read_description(path: Path) -> tuple[Config, Names | None, TrainingMetadata | None]:
    properties = read_properties(path)
    try:
        check_format_version(path, int(properties["darknet_py_format"]), FORMAT)
        training = json.loads(properties.get("training", "null"))
        return (
            Config(properties["cfg"], str(path)),
            clean_names(parse_record(json.loads(properties["names"]), list[str], path)) or None,
            None if training is None else TrainingMetadata.from_dict(training, path),
        )
    except MALFORMED_JSON_ERRORS as error:
        message = "the file is corrupt, or was not written by `darknet-py convert`"
        raise DarknetError(path, message) from error


def read_properties(path: Path) -> dict[str, str]:
    """Return the metadata of an ONNX or IR file, which is empty if the file has another format."""
    with translate_os_errors(path), path.open("rb") as file:
        if detect_file_type(path) == FileType.OPENVINO:
            from lxml import etree

            # OpenVINO writes control characters, which XML forbids.
            root = etree.fromstring(file.read(), etree.XMLParser(recover=True, huge_tree=True))
            elements = root.iterfind("rt_info/framework/*")
            return {str(element.tag): element.get("value", "") for element in elements}
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load_model_from_string(file.read())
        except DecodeError:
            return {}
        return {entry.key: entry.value for entry in model.metadata_props}


def record_bin_hash(xml_path: Path) -> None:
    """Add the SHA-256 of an IR's .bin file to its metadata, as OpenVINO does not check it."""
    element = f'<{BIN_HASH_KEY} value="{compute_sha256(xml_path.with_suffix(".bin"))}" />'
    before, tag, after = xml_path.read_bytes().rpartition(b"</framework>")
    xml_path.write_bytes(before + element.encode() + tag + after)


def has_recorded_bin(xml_path: Path) -> bool:
    """Return whether the .bin file of an IR is the one that was written with it, if known."""
    expected_hash = read_properties(xml_path).get(BIN_HASH_KEY)
    return not expected_hash or expected_hash == compute_sha256(xml_path.with_suffix(".bin"))


def is_export_of(path: Path, model: Any) -> bool:
    """Return whether `path` is an export with the layers, names and weights of the `Model`."""
    with suppress(DarknetError):
        config, names, _ = read_description(path)
        return (
            (read_layers(config, []), names) == (model.graph.layers, model.names)
            and read_properties(path).get(WEIGHTS_HASH_KEY) == model.read_weights().compute_sha256()
            and has_recorded_bin(path)
        )
    return False
