"""Errors of dependencies that a user can fix: a missing package or system library, or memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from darknet_py.base.errors import DarknetError

# The modules of requirements/train.txt that an installation for detection does not have.
TRAINING_MODULES = ("faster_coco_eval", "jinja2", "matplotlib", "psutil", "torch")


def require_modules(location: object, feature: str, *modules: str) -> None:
    """Raise DarknetError unless `modules` are installed. Each has the name of its package."""
    if missing_modules := [name for name in modules if find_spec(name) is None]:
        hint = f"run `pip install {' '.join(missing_modules)}`"
        raise DarknetError(location, f"{feature} needs {', '.join(missing_modules)}", hint)


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Convert an ImportError of a missing dependency to a DarknetError with an install command."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] in TRAINING_MODULES:
            require_modules("", "this feature", *TRAINING_MODULES)
        if not any(name in str(error) for name in ("libGL", "libglib", "libgthread", "libxcb")):
            raise
        raise DarknetError(
            "OpenCV",
            f"cannot load a system library ({error})",
            "run `apt-get install libgl1 libglib2.0-0`, or use the headless build: "
            "`pip uninstall -y opencv-python && pip install opencv-python-headless`",
        ) from error


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is an allocation failure.

    Torch and OpenVINO report one only in the message of a RuntimeError.
    """
    pattern = "can't allocate memory|not enough memory|out of memory|bad_alloc|Failed to allocate"
    return isinstance(error, MemoryError) or re.search(pattern, str(error)) is not None
