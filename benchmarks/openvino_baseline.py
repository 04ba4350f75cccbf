"""Baseline: an ONNX export run by OpenVINO with default settings, without darknet_py.

openvino_baseline.py ONNX IMAGE [f32]  for each call count on stdin, prints the median seconds of
                                       `blobFromImage` and inference, without decoding
openvino_baseline.py ONNX SOURCE       an asynchronous loop with `NMSBoxes` over a directory or
                                       a video
"""

import statistics
import sys
import timeit
from pathlib import Path

import cv2
import numpy as np

sys.modules["openvino_telemetry"] = None
import openvino as ov  # noqa: E402

source, core = Path(sys.argv[2]), ov.Core()


def make_blob(image):
    return cv2.dnn.blobFromImage(image, 1 / 255, input_size, swapRB=True)


def iterate_images():
    if source.is_dir():
        yield from (cv2.imread(str(path)) for path in sorted(source.glob("*.jpg")))
        return
    capture = cv2.VideoCapture(str(source))
    while (frame := capture.read()[1]) is not None:
        yield frame


def print_detection_count(request, _):
    rows = request.get_output_tensor().data[0]
    rows = rows[:, rows[4:].max(0) > 0.25].T
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    print(len(cv2.dnn.NMSBoxes(boxes, rows[:, 4:].max(1), 0.25, 0.45)))


if source.suffix == ".jpg":
    options = {"INFERENCE_PRECISION_HINT": sys.argv[3]} if sys.argv[3:] else {}
    model, image = core.compile_model(sys.argv[1], "CPU", options), cv2.imread(str(source))
    input_size = tuple(model.input().shape)[:1:-1]
    for line in sys.stdin:
        times = timeit.repeat(lambda: model(make_blob(image)), number=1, repeat=int(line))
        print(statistics.median(times), flush=True)
else:
    model = core.compile_model(sys.argv[1], "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    input_size, queue = tuple(model.input().shape)[:1:-1], ov.AsyncInferQueue(model)
    queue.set_callback(print_detection_count)
    for image in iterate_images():
        queue.start_async(make_blob(image))
    queue.wait_all()
