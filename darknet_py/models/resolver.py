"""Resolving a MODEL argument to its parts: the cfg, the names and the weights."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from darknet_py.base.errors import DarknetError, suggest_match
from darknet_py.base.files import PathLike
from darknet_py.base.urls import is_url, redact_url
from darknet_py.media.directories import is_run_directory, list_files
from darknet_py.models.run_directory import BEST_STEM, LAST_STEM, Run, find_run
from darknet_py.models.training_metadata import (
    TrainingMetadata,
    read_metadata_file,
    read_run_metadata,
)
from darknet_py.models.weights_registry import OFFICIAL_WEIGHTS
from darknet_py.network.config import BUNDLED_NETWORKS, Config, get_bundled_path
from darknet_py.network.config_edits import set_input_size
from darknet_py.network.file_types import EXPORTED_TYPES, FileType, detect_file_type
from darknet_py.network.graph import read_layers
from darknet_py.network.sizes import Size

if TYPE_CHECKING:  # `info` imports neither NumPy nor torch
    from darknet_py.models.torch_files import TorchFile
    from darknet_py.network.weights import Weights

type NamesLike = PathLike | Iterable[str]
TORCH_SUFFIXES = (".pt", ".pth")
_MODEL_HINT = (
    "pass a .cfg, .weights, .pt, .onnx or .xml file, a run directory, "
    f"or one of {', '.join(BUNDLED_NETWORKS)}"
)


@dataclass(frozen=True)
class ModelParts:
    """The parts of a model, located but not yet validated against each other."""

    config: Config
    names: NamesLike | None = None
    weights: Path | TorchFile | Weights | None = None
    bundled_name: str = ""
    run: Run | None = None  # the training run that produced it
    module: Any = None  # a module with hooks or changed layers, run unmodified
    metadata: TrainingMetadata | None = None  # stored with the weights


class InMemoryModel(Protocol):
    """A model without a file: a `Darknet` module."""

    def create_snapshot(self, allow_custom: bool = False) -> ModelParts: ...


type ModelSource = PathLike | InMemoryModel


def find_model(
    model: ModelSource,
    weights: PathLike | None = None,
    names: NamesLike | None = None,
    size: Size | None = None,
    allow_custom: bool = False,
) -> ModelParts:
    """Locate the parts of `model`, unchecked. `open_model` describes the arguments."""
    model = getattr(model, "module", model)  # unwrap DistributedDataParallel
    # isinstance would fail for a module that torch.compile has wrapped
    if hasattr(model, "create_snapshot"):
        parts = model.create_snapshot(allow_custom and weights is None)
    elif not isinstance(model, str | os.PathLike):
        hint = "pass a path, a bundled name or a Darknet module"
        raise DarknetError("model", f"expected a model, got {type(model).__name__}", hint)
    elif weights is not None and Path(weights).suffix.lower() == ".cfg":
        return find_model(weights, model, names, size)  # OpenCV takes the two in either order
    else:
        parts = _locate_parts(model)
    if weights is not None:
        parts = _override_weights(parts, Path(weights))
    if isinstance(parts.weights, Path) and not parts.metadata:
        parts = replace(parts, metadata=read_metadata_file(parts.weights))
    if names is not None:
        parts = replace(parts, names=Path(names) if isinstance(names, str) else names)
    if size is not None and parts.config.sections:
        parts = replace(parts, config=set_input_size(parts.config, size))
    return parts


def is_model_name(name: str) -> bool:
    """Return whether `name` is a MODEL rather than a DATA, for commands that accept either."""
    path = Path(name)
    if path.is_dir():
        extra_paths = set(path.glob("[!.]*")) - set(list_files(path, ".cfg", ".weights", ".names"))
        return is_run_directory(path) or (bool(list_files(path, ".cfg")) and not extra_paths)
    if path.suffix.lower() == ".xml":  # or else it has labels
        return detect_file_type(path) == FileType.OPENVINO
    suffixes = (".cfg", ".weights", ".backup", ".onnx", ".t7", *TORCH_SUFFIXES)
    return name in BUNDLED_NETWORKS or path.suffix.lower() in suffixes or ".conv." in path.name


def is_weights_source(model: PathLike) -> bool:
    """Return whether `model` is a weights file or a directory, not a cfg or a bundled name."""
    path = Path(model)
    if _is_bundled(model):
        return False
    return path.is_dir() or (path.exists() and detect_model_file_type(path) != FileType.CFG)


def read_weights_metadata(path: Path) -> TrainingMetadata:
    """Return the training metadata of a weights file of any format, which needs no cfg."""
    _, _, metadata, _ = _open_weights(path)
    return metadata or read_metadata_file(path) or read_run_metadata(find_run(path.parent))


def _locate_parts(model: PathLike) -> ModelParts:
    path = Path(model)
    if is_url(str(model)):
        raise DarknetError(
            redact_url(str(model)), "a model cannot be loaded from a URL", _MODEL_HINT
        )
    if _is_bundled(model):
        return _read_bundled_parts(str(model))
    if not path.exists():
        raise DarknetError(
            model, "no such model", suggest_match(str(model), BUNDLED_NETWORKS, _MODEL_HINT)
        )
    if path.is_dir():
        return _read_directory_parts(path)
    if detect_model_file_type(path) == FileType.CFG:
        return _read_cfg_parts(path, _find_weights_for_cfg(path))
    config, names, metadata, weights = _open_weights(path)
    parts = ModelParts(config, run=find_run(path.parent)) if config else _read_sibling_parts(path)
    return replace(parts, names=names or parts.names, weights=weights, metadata=metadata)


def _open_weights(
    path: Path,
) -> tuple[Config | None, NamesLike | None, TrainingMetadata | None, Path | TorchFile]:
    """Return the cfg embedded in `path` (or None), and its class names, metadata and weights."""
    file_type = detect_model_file_type(path) if path.exists() else None
    if file_type in EXPORTED_TYPES:
        from darknet_py.models.exported_files import read_description

        return *read_description(path), path
    if file_type == FileType.TORCH:
        from darknet_py.models.torch_files import TorchFile

        torch_file = TorchFile(path)
        if torch_file.has_cfg:
            return *torch_file.read_description(), torch_file.read_metadata(), torch_file
        return None, _find_sibling(path, ".names"), None, torch_file
    return None, _find_sibling(path, ".names"), None, path


def detect_model_file_type(path: Path) -> FileType:
    """Return CFG, WEIGHTS, TORCH or an exported type, by content or else by suffix."""
    file_type, suffix = detect_file_type(path), path.suffix.lower()
    if file_type in (FileType.CFG, FileType.WEIGHTS, FileType.TORCH, *EXPORTED_TYPES):
        return file_type
    if file_type in (None, FileType.TEXT, FileType.BINARY):  # the reader reports any error
        if suffix == ".onnx":
            return FileType.ONNX
        if suffix in TORCH_SUFFIXES:
            return FileType.TORCH
        if suffix in (".weights", ".backup") or suffix[1:].isdecimal():  # as in darknet53.conv.74
            return FileType.WEIGHTS
        if file_type != FileType.BINARY and suffix not in (".names", ".txt"):
            return FileType.CFG
    actual_type = (
        "a list of class names" if suffix == ".names" and file_type == FileType.TEXT else file_type
    )
    hint = "extract it first" if file_type == FileType.ARCHIVE else _MODEL_HINT
    raise DarknetError(path, f"expected a Darknet model, got {actual_type}", hint)


def _is_bundled(model: PathLike) -> bool:
    return str(model) in BUNDLED_NETWORKS and not is_run_directory(Path(model))


def _read_bundled_parts(name: str) -> ModelParts:
    names = get_bundled_path("coco", ".names") if name in OFFICIAL_WEIGHTS else None
    return ModelParts(Config.read(get_bundled_path(name)), names, None, name)


def _read_cfg_parts(cfg_path: Path, weights_path: Path | None) -> ModelParts:
    return ModelParts(
        Config.read(cfg_path),
        _find_sibling(cfg_path, ".names"),
        weights_path,
        run=find_run(cfg_path.parent),
    )


def _read_directory_parts(directory: Path) -> ModelParts:
    run = find_run(directory)
    # Reading the record also raises for a newer format version.
    if run and (stage := run.read_record().get("publishing_stage")) is not None:
        cfg_path, names_path = run.stages / f"{stage}.cfg", _find_sibling(run.cfg, ".names")
        metadata = read_run_metadata(run)
        weights_path = cfg_path.with_suffix(".weights")
        return ModelParts(
            Config.read(cfg_path), names_path, weights_path, run=run, metadata=metadata
        )
    cfg_path = _find_single_cfg(directory, "this directory")
    return _read_cfg_parts(
        cfg_path,
        _find_sibling(
            cfg_path, ".weights", BEST_STEM, LAST_STEM, f"{cfg_path.stem}_best", cfg_path.stem
        ),
    )


def _read_sibling_parts(weights_path: Path) -> ModelParts:
    stem = re.sub(r"_(best|last|final|\d+)$", "", weights_path.stem)
    if cfg_path := _find_sibling(weights_path, ".cfg", weights_path.stem, stem):
        return _read_cfg_parts(cfg_path, weights_path)
    if weights_path.stem in BUNDLED_NETWORKS:
        return _read_bundled_parts(weights_path.stem)
    return _read_cfg_parts(
        _find_single_cfg(weights_path.parent, f"the directory of {weights_path.name}"), weights_path
    )


def _override_weights(parts: ModelParts, path: Path) -> ModelParts:
    """Return `parts` with the weights in `path`.

    Class names belong to trained weights, so the weights' names take precedence over the cfg's.
    """
    config, names, metadata, weights = _open_weights(path)
    is_exported = config and detect_model_file_type(path) in EXPORTED_TYPES
    if config and is_exported and read_layers(parts.config, []) != read_layers(config, []):
        hint = "an exported file embeds its cfg, so pass it as the model"
        raise DarknetError(path, f"the file was not converted from {parts.config.source}", hint)
    run = find_run(path.parent) or parts.run
    return replace(parts, names=names or parts.names, weights=weights, metadata=metadata, run=run)


def _find_weights_for_cfg(cfg_path: Path) -> Path | None:
    return _find_sibling(
        cfg_path, ".weights", *(cfg_path.stem + tag for tag in ("", "_best", "_final", "_last"))
    )


def _find_sibling(path: Path, suffix: str, *stems: str) -> Path | None:
    """Return the first sibling of `path` with `suffix` and one of `stems` (default: its stem)."""
    paths_by_stem = {sibling.stem: sibling for sibling in list_files(path.parent, suffix)}
    return next(
        (paths_by_stem[stem] for stem in stems or [path.stem] if stem in paths_by_stem), None
    )


def _find_single_cfg(directory: Path, description: str) -> Path:
    """Return the run's cfg or the only cfg in `directory`, which errors call `description`."""
    if is_run_directory(directory) and Run(directory).cfg.is_file():
        return Run(directory).cfg
    cfg_paths = list_files(directory, ".cfg")
    if len(cfg_paths) != 1:
        hint = "pass the .cfg as the model, and the weights with --weights"
        raise DarknetError(
            directory, f"expected 1 .cfg file in {description}, got {len(cfg_paths)}", hint
        )
    return cfg_paths[0]
