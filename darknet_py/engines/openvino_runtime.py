"""OpenVINO, imported with its telemetry disabled, and usable after a fork."""

import os
import weakref
from typing import Any

from darknet_py.base.native_threads import NativeThreadPool, leak_objects
from darknet_py.base.process import disable_telemetry

disable_telemetry()
import openvino as ov  # noqa: E402
from openvino import opset13 as ops  # noqa: E402

# One Core per process. Each Core installs a signal-handler stack for its thread, and frees it when
# destroyed. If two are destroyed out of order, the next Ctrl-C causes a segmentation fault.
core = ov.Core()
# A mapped weights file could not be replaced on Windows, and would crash us if overwritten.
core.set_property({"ENABLE_MMAP": False})
stream_pool = NativeThreadPool()
_compiled_models: weakref.WeakSet[Any] = weakref.WeakSet()

__all__ = ["compile_for_cpu", "core", "ops", "ov", "stream_pool"]


def compile_for_cpu(network: Any, options: dict[str, Any]) -> Any:
    """Compile `network`. With NUM_STREAMS=0, the model runs in the calling thread."""
    compiled_model = core.compile_model(
        network, "CPU", options if stream_pool.claim_threads() else options | {"NUM_STREAMS": 0}
    )
    _compiled_models.add(compiled_model)
    return compiled_model


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: leak_objects(core, *_compiled_models))
