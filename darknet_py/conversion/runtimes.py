"""The export formats. Each is converted from ONNX, and verified in the runtime that reads it."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from darknet_py.base.native_threads import serialize_first_call
from darknet_py.base.parallel import get_core_count
from darknet_py.base.process import disable_telemetry
from darknet_py.models.exported_files import record_bin_hash


class ExportError(Exception):
    """A runtime cannot convert or run a network, or its outputs are incorrect."""


@dataclass(frozen=True)
class Runtime:
    name: str
    precisions: tuple[str, ...]
    # Takes (onnx_path, output_path, is_fp16), and writes output_path.
    convert_onnx: Callable[[Path, Path, bool], object]
    # Takes (exported path, input batch, ONNX output names), and returns those outputs.
    run_model: Callable[[Path, np.ndarray, list[str]], list[np.ndarray]]
    other_suffixes: tuple[str, ...] = ()  # of the separate weights file, if the format has one
    modules: tuple[str, ...] = ()
    has_dynamic_shapes: bool = True  # which NMS requires too


def _run_onnx(path: Path, batch: np.ndarray, output_names: list[str]) -> list[np.ndarray]:
    if find_spec("onnxruntime"):
        return _run_onnx_runtime(path, batch, output_names)
    if find_spec("openvino"):
        return _run_openvino(path, batch, output_names)
    from onnx.reference import ReferenceEvaluator

    reference = ReferenceEvaluator(path.read_bytes())
    arrays: Any = reference.run(output_names, {reference.input_names[0]: batch})
    return arrays


@serialize_first_call
def _run_onnx_runtime(path: Path, batch: np.ndarray, output_names: list[str]) -> list[np.ndarray]:
    disable_telemetry()
    import onnxruntime

    model = onnx.load(path)
    for name in set(output_names) - {output.name for output in model.graph.output}:
        model.graph.output.add(name=name)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, get_core_count()
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(output_names, {session.get_inputs()[0].name: batch})
    except Exception as error:  # its exception types have no common base class
        raise ExportError(f"ONNX Runtime cannot run it: {_get_last_line(str(error))}") from error


@serialize_first_call
def _run_openvino(path: Path, batch: np.ndarray, output_names: list[str]) -> list[np.ndarray]:
    from darknet_py.engines.openvino_runtime import compile_for_cpu, core

    try:
        network = core.read_model(path)
        network.add_outputs(output_names)
        results = compile_for_cpu(network, {"INFERENCE_PRECISION_HINT": "f32"})(batch)
    except RuntimeError as error:
        raise ExportError(f"OpenVINO cannot run it: {_get_last_line(str(error))}") from error
    return [results[name] for name in output_names]


@serialize_first_call
def _convert_to_openvino(onnx_path: Path, output_path: Path, is_fp16: bool) -> None:
    from darknet_py.engines.openvino_runtime import core, ov

    network = core.read_model(onnx_path)
    try:
        ov.save_model(network, output_path, compress_to_fp16=is_fp16)
    except RuntimeError as error:
        raise OSError(f"cannot write a temporary file: {_get_last_line(str(error))}") from error
    record_bin_hash(output_path)


def _convert_to_ncnn(onnx_path: Path, output_path: Path, is_fp16: bool) -> None:
    import pnnx

    # pnnx parses = and , in a path as syntax, so it gets base names in the temporary directory.
    command = [pnnx.EXEC_PATH, onnx_path.name, f"ncnnparam={output_path.name}", f"fp16={is_fp16:d}"]
    command.append(f"ncnnbin={output_path.with_suffix('.bin').name}")
    process = subprocess.run(command, cwd=onnx_path.parent, capture_output=True, check=False)
    if process.returncode or not output_path.exists():
        reason = _get_last_line(process.stderr.decode(errors="replace"))
        raise ExportError(f"pnnx cannot convert this layer: {reason}")


def _run_ncnn(path: Path, batch: np.ndarray, output_names: list[str]) -> list[np.ndarray]:
    """Run the model in a child process, because NCNN crashes on layers that it gets incorrectly."""
    array_path = path.with_suffix(".npz")
    np.savez(array_path, batch[0])
    program_path = Path(__file__).with_name("ncnn_process.py")
    command = [sys.executable, "-P", str(program_path), path.stem, str(len(output_names))]
    process = subprocess.run(command, cwd=path.parent, capture_output=True, check=False)
    if process.returncode:
        reason = _get_last_line(process.stderr.decode(errors="replace")) or "it crashed"
        raise ExportError(f"NCNN cannot run this layer: {reason}")
    with np.load(array_path) as arrays:
        return [array[None] for array in arrays.values()]


def _get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


RUNTIMES = {
    ".onnx": Runtime(
        "ONNX",
        ("fp32", "fp16", "int8"),
        lambda onnx_path, output_path, _: onnx_path.replace(output_path),
        _run_onnx,
    ),
    ".xml": Runtime(
        "OpenVINO IR",
        ("fp32", "fp16", "int8"),
        _convert_to_openvino,
        _run_openvino,
        (".bin",),
        ("openvino",),
    ),
    ".param": Runtime(
        "NCNN",
        ("fp32", "fp16"),
        _convert_to_ncnn,
        _run_ncnn,
        (".bin",),
        ("pnnx", "ncnn"),
        has_dynamic_shapes=False,
    ),
}
