"""Conversion of a model to other formats. Each file is verified before it gets its final name."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from darknet_py.base.atomic_write import write_atomically, write_files
from darknet_py.base.errors import DarknetError, log
from darknet_py.base.files import PathLike, compute_sha256
from darknet_py.base.overwrite_policy import check_replaceable, has_content, reject_input_overwrite
from darknet_py.conversion.runtimes import RUNTIMES
from darknet_py.models.model import Model, ModelLike, open_model
from darknet_py.models.names import check_names_file, write_names
from darknet_py.models.resolver import TORCH_SUFFIXES, NamesLike, detect_model_file_type
from darknet_py.models.training_metadata import get_metadata_writers
from darknet_py.network.config import Config
from darknet_py.network.file_types import FileType
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.sizes import Size
from darknet_py.network.weights import Header, Weights, read_weights
from darknet_py.yolo import CONF, IOU


@dataclass(frozen=True)
class Conversion:
    files: list[Path]
    difference: float  # the maximum difference between the reloaded result and the source
    compared: str  # a description of the compared values

    def __str__(self) -> str:
        lines = "".join(f"wrote {path}\n" for path in self.files)
        return f"{lines}largest difference from the source: {self.difference:.2g} ({self.compared})"


def convert(
    model: ModelLike,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    names: NamesLike | None = None,
    size: Size | None = None,
    layers: int | None = None,
    layout: str | None = None,
    nms: bool = False,
    conf: float = CONF,
    iou: float = IOU,
    dynamic: bool = False,
    precision: str = "fp32",
    images: PathLike | None = None,
    force: bool = False,
    batch_norm_eps: float | None = None,
) -> Conversion:
    """Write a model in the format that the extension of `output` selects.

    Args:
        model: A bundled name, a model's file, a run directory or a `Darknet` module.
        output: The output path: .weights, .pt, or an export to .onnx, .xml or .param.
        weights: A file that overrides the model's weights.
        names: Class names, or a file of them, that override the model's.
        size: An input size that overrides the cfg's.
        layers: Write only this number of first layers, as a backbone file.
        layout: The output layout of an export: "centres", "yolov5", "hank" or "raw".
        nms: Include NMS in the export, which then outputs (batch, 300, 6) final detections.
        conf: The confidence threshold of that NMS.
        iou: The IoU threshold of that NMS.
        dynamic: Export with a dynamic batch size, height and width.
        precision: The precision of an export: "fp32", "fp16" or "int8".
        images: The calibration images for int8.
        force: Overwrite an existing `output` that has different content.
        batch_norm_eps: The batch norm epsilon with which another port trained a PyTorch file.

    Returns:
        The paths of the written files, and their maximum difference from the source.

    Raises:
        DarknetError: An argument or the model is invalid, an existing file would be lost, or the
            result differs from the source.
    """
    model, output = open_model(model, weights, names, size), Path(output)
    if batch_norm_eps is not None:
        model = _apply_batch_norm_eps(model, batch_norm_eps)
    suffix = output.suffix.lower()
    precision = "fp32" if precision == "auto" else precision
    if suffix == ".tflite":
        message = "the .tflite converter, onnx2tf, requires a separate environment"
        hint = "convert to .onnx, and follow the three lines under LiteRT in docs/devices.md"
        raise DarknetError(output, message, hint)
    if suffix not in RUNTIMES and (layout or nms or dynamic or images or precision != "fp32"):
        option_names = "--layout, --nms, --dynamic, --precision and --images"
        raise DarknetError(output, f"{option_names} apply only to {', '.join(RUNTIMES)}")
    if nms and layout:
        raise DarknetError("--nms", "conflicts with --layout", "omit one of them")
    if not nms and (conf, iou) != (CONF, IOU):
        raise DarknetError("--conf and --iou", "these are the thresholds of NMS", "add --nms")
    reject_input_overwrite(output, model.files)
    if suffix in RUNTIMES and layers is None:
        from darknet_py.conversion.export import export_model
        from darknet_py.conversion.onnx_model import ExportOptions

        layout = "nms" if nms else layout or ("centres" if model.graph.heads else "raw")
        options = ExportOptions(layout, dynamic, precision, images, conf, iou)
        return Conversion(*export_model(model, output, options, force))
    if layers is None and suffix not in (".weights", *TORCH_SUFFIXES):
        hint = "use .weights, .pt, .onnx, .xml (OpenVINO) or .param (NCNN), or pass --layers N"
        raise DarknetError(output, "unsupported file extension", hint)
    source_weights = (
        model.read_weights() if layers is None else _extract_backbone(model, output, layers)
    )
    check_replaceable(output, partial(_has_identical_weights, source_weights), force=force)
    if layers is not None:
        write_files({output: partial(_write_weights, source_weights, model.graph)})
        return Conversion([output], 0.0, "weights")
    if suffix == ".weights":
        return _write_darknet(model, source_weights, output)
    return _write_torch(model, source_weights, output)


def _apply_batch_norm_eps(model: Model, eps: float) -> Model:
    from darknet_py.models.torch_files import TorchFile

    path = model.weights_path
    if path is None or detect_model_file_type(path) != FileType.TORCH or not 0 < eps < 1:
        raise DarknetError(
            "--batch-norm-eps", "expected a PyTorch file, and a value > 0 and < 1 such as 1e-5"
        )
    return replace(model, weights=TorchFile(path, eps))


def _has_identical_weights(weights: Weights, output_path: Path) -> bool:
    """Return whether `output_path` contains `weights`. Other weights may be a run's only copy."""
    if output_path.suffix.lower() not in TORCH_SUFFIXES:
        return compute_sha256(output_path) == weights.compute_sha256()
    from darknet_py.models.torch_files import TorchFile

    with suppress(DarknetError):
        file = TorchFile(output_path)
        if file.has_cfg:
            config, _ = file.read_description()
            return (
                file.read_weights(build_graph(config)).compute_sha256() == weights.compute_sha256()
            )
    return False


def _write_torch(model: Model, weights: Weights, output_path: Path) -> Conversion:
    from darknet_py.models.torch_files import write_torch_file

    with write_atomically(output_path) as temporary_path:
        write_torch_file(temporary_path, model.graph, model.names, model.training_metadata, weights)
        _verify_copy(output_path, weights, open_model(temporary_path).read_weights())
    return Conversion([output_path], 0.0, "weights")


def _write_darknet(model: Model, weights: Weights, output_path: Path) -> Conversion:
    config = model.graph.config
    cfg_path, names_path = output_path.with_suffix(".cfg"), output_path.with_suffix(".names")
    check_replaceable(
        cfg_path,
        lambda _: Config.read(cfg_path).has_same_text(config),
        message="the file exists and differs from the model's cfg",
        hint="move the file, or choose another name for the output",
    )
    check_names_file(names_path, model.names, model.graph.classes)
    writers: dict[Path, Callable[[Path], None]] = {}
    if not has_content(cfg_path):
        writers[cfg_path] = config.save
    if model.names and not has_content(names_path):
        writers[names_path] = partial(write_names, names=model.names)
    writers[output_path] = partial(_write_weights, weights, model.graph)
    metadata_writers = get_metadata_writers(model.training_metadata, output_path)
    write_files(writers | metadata_writers)
    paths = [output_path, cfg_path, *([names_path] if model.names else [])]
    return Conversion(paths + list(filter(Path.exists, metadata_writers)), 0.0, "weights")


def _extract_backbone(model: Model, output_path: Path, layer_count: int) -> Weights:
    if output_path.suffix.lower() in (*RUNTIMES, ".cfg", *TORCH_SUFFIXES):
        raise DarknetError(
            output_path,
            "a backbone must be a Darknet weights file",
            f"name it NAME.conv.{layer_count}",
        )
    layers = {
        index: arrays
        for index, arrays in model.read_weights().layers.items()
        if index < layer_count
    }
    if not layers:
        raise DarknetError("layers", f"the first {layer_count} layers have no weights")
    if layer_count > len(model.graph.nodes):
        log.warning("the model has only %d layers", len(model.graph.nodes))
    return Weights(layers, Header())


def _write_weights(weights: Weights, graph: Graph, path: Path) -> None:
    weights.save(path)
    _verify_copy(path, weights, read_weights(path, graph, partial=True))


def _verify_copy(path: Path, source: Weights, copy: Weights) -> None:
    if copy.compute_sha256() != source.compute_sha256():
        raise DarknetError(path, "not written: the copy differs from its source")
