"""Loading of a PyTorch file, with its checksums verified and without executing any code in it."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import reject_placeholder, translate_os_errors
from darknet_py.base.native_threads import FIRST_USE_LOCK
from darknet_py.models.torch_archive import normalize_torch_file

_ULTRALYTICS_PATTERN = r"ultralytics|models\.(yolo|common)"


def load_torch_file(path: Path) -> dict[str, Any]:
    """Load only tensors, arrays and primitive values, so that no code in `path` is executed."""
    with translate_os_errors(path), path.open("rb") as file:
        reject_placeholder(path, file.read(1000))
        try:
            readable_file = normalize_torch_file(file)
            # The allowed globals are process-wide, and leaving the block removes them.
            with FIRST_USE_LOCK, torch.serialization.safe_globals(_get_numpy_globals()):
                content = torch.load(readable_file, map_location="cpu", weights_only=True)
        except Exception as error:  # a corrupt pickle can raise nearly anything
            raise _create_load_error(path, error) from error
    if not isinstance(content, dict):
        raise DarknetError(path, f"expected a model or a state dict, got {type(content).__name__}")
    return content


def _create_load_error(path: Path, error: Exception) -> DarknetError:
    if not (match := re.search(r"GLOBAL (\w[\w.]*)", str(error))):
        reason = f": {error}" if isinstance(error, zipfile.BadZipFile) else ""
        return DarknetError(path, f"the file is corrupt{reason}", "restore it from its source")
    if re.match(_ULTRALYTICS_PATTERN, match[1]):
        message = "unsupported YOLOv5-style Ultralytics model: no Darknet cfg describes it"
        return DarknetError(path, message, "run it with the ultralytics package")
    message = f"the file contains Python objects ({match[1]}), which can execute code when loaded"
    return DarknetError(path, message, "save a plain state dict instead")


def _get_numpy_globals() -> list[Any]:
    """Return the globals that unpickle NumPy values, such as a checkpoint's epoch or best score."""
    array = np.zeros(1)
    constructors: list[Any] = [
        array.__reduce__()[0],
        array.__reduce_ex__(5)[0],
        array[0].__reduce__()[0],
    ]
    numpy_1_aliases = [
        (function, f"{function.__module__.replace('._core', '.core')}.{function.__name__}")
        for function in constructors
    ]
    dtypes = {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}
    required_globals = [*constructors, *numpy_1_aliases, bytes, np.ndarray, np.dtype, *dtypes]
    # Omit those that the caller has allowed, which `safe_globals` would remove on exit.
    allowed_globals = torch.serialization.get_safe_globals()
    return [entry for entry in required_globals if entry not in allowed_globals]
