import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from builders import create_image

from darknet_py import Detector
from darknet_py.base.native_threads import serialize_first_call
from darknet_py.engines import openvino_engine


def test_serialize_first_call_allows_concurrency_after_first_return():
    barrier = threading.Barrier(2, timeout=10)
    call_serialized = serialize_first_call(lambda function: function())
    call_serialized(int)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(call_serialized, [barrier.wait] * 2)) == [0, 1]


@pytest.mark.parametrize("detector_count", [1, 2])
def test_openvino_engine_serializes_first_inference_across_threads_and_detectors(
    small_cfg, monkeypatch, detector_count
):
    events, infer_batch = [], openvino_engine._infer_batch

    def record_inference(*arguments):
        events.append("start")
        time.sleep(0.2)
        maps = infer_batch(*arguments)
        events.append("end")
        return maps

    monkeypatch.setattr(openvino_engine, "_infer_batch", record_inference)
    detectors = [Detector(small_cfg, engine="openvino") for _ in range(detector_count)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: detectors[index % detector_count](create_image()), range(4)))
    assert events[:2] == ["start", "end"]
