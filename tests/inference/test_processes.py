"""Detector in multiple processes: pickled, or inherited through a fork."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from builders import create_image

from darknet_py import Darknet, DarknetError, Detector

FORK_SCRIPT = """
import gc, multiprocessing, os, signal, sys
import numpy as np
from darknet_py import Detector

image = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)

def count_detections(detector):
    results = [detector(image), detector(image, tile=True), *detector.stream([image] * 16)]
    return [len(detections) for detections in results]

def create_detector():
    return Detector(sys.argv[1], engine=sys.argv[2], device="cpu", precision="fp32")

detector = create_detector()
expected = count_detections(detector)
# This detector is garbage-collected, and leaves idle threads that a new detector would reuse.
count_detections(create_detector())
gc.collect()
if not os.fork():
    signal.alarm(60)
    # Exit through sys.exit, as gunicorn's workers do.
    sys.exit(
        count_detections(detector) != expected or count_detections(create_detector()) != expected
    )
assert os.wait()[1] == 0
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(count_detections, [detector]).get(60) == expected
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_detector_works_in_forked_child_after_use_in_parent(small_cfg, engine):
    subprocess.run([sys.executable, "-c", FORK_SCRIPT, small_cfg, engine], check=True, timeout=150)


@pytest.mark.parametrize("as_module", [False, True])
def test_detector_pickle_includes_weights(small_cfg, as_module):
    weights_path = small_cfg.with_suffix(".weights")
    detector = Detector(
        Darknet(weights_path) if as_module else weights_path, size=96, precision="fp32"
    )
    detector.names = ("a", "b", "c")
    expected, pickled_detector = detector(create_image()), pickle.dumps(detector)
    weights_path.unlink()
    actual = pickle.loads(pickle.dumps(pickle.loads(pickled_detector)))(create_image())
    assert len(actual) and actual.names == expected.names
    np.testing.assert_array_equal(actual.xyxy, expected.xyxy)


def test_detector_pickle_rejects_modified_weights_file(small_cfg):
    detector = Detector(small_cfg)
    os.utime(small_cfg.with_suffix(".weights"), (0, 0))
    with pytest.raises(DarknetError, match="has changed since"):
        pickle.dumps(detector)


BUSY_FORK_SCRIPT = """
import os, signal, sys, threading, time
import numpy as np
from darknet_py import Detector

detector, image = Detector(sys.argv[1]), np.zeros((100, 100, 3), np.uint8)
detection_count = len(detector(image))

def detect_forever():
    while True:
        detector(image)

for _ in range(2):
    threading.Thread(target=detect_forever, daemon=True).start()
for _ in range(25):
    time.sleep(0.01)
    if not os.fork():
        signal.alarm(30)
        os._exit(len(detector(image)) != detection_count)
    if os.wait()[1]:
        os._exit(1)
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_detector_works_in_child_that_is_forked_while_other_threads_detect(small_cfg):
    subprocess.run([sys.executable, "-c", BUSY_FORK_SCRIPT, small_cfg], check=True, timeout=150)
