"""Worker that times darknet_py. For each call count on stdin, prints the median seconds per call.

darknet_py_worker.py MODEL IMAGE PRECISION  a Detector, from an array to boxes
darknet_py_worker.py CFG IMAGE forward      compat.dnn's `forward`; under OpenCV 4, cv2.dnn's
"""

import statistics
import sys
import timeit
from functools import partial
from pathlib import Path

import cv2

model_path, image, mode = Path(sys.argv[1]), cv2.imread(sys.argv[2]), sys.argv[3]
if mode == "forward":
    if hasattr(cv2.dnn, "readNetFromDarknet"):
        from cv2 import dnn
    else:
        from darknet_py.compat import dnn
    network = dnn.readNetFromDarknet(str(model_path), str(model_path.with_suffix(".weights")))
    blob = dnn.blobFromImage(image, 1 / 255, (416, 416), swapRB=True)

    def run_inference():
        network.setInput(blob)
        network.forward(network.getUnconnectedOutLayersNames())
else:
    from darknet_py import Detector

    run_inference = partial(Detector(model_path, precision=mode), image)
for line in sys.stdin:
    print(statistics.median(timeit.repeat(run_inference, number=1, repeat=int(line))), flush=True)
