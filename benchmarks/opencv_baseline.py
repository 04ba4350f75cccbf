"""Baseline: OpenCV 4's DetectionModel. Runs in a separate environment, without darknet_py.

opencv_baseline.py CFG SIZE VIDEO                a sequential read-and-detect loop
opencv_baseline.py CFG SIZE VIDEO OUTPUT PRESET  the same loop, with drawing and H.264 encoding
opencv_baseline.py CFG SIZE IMAGE                for each call count on stdin, prints the median
                                                 seconds per call
"""

import statistics
import sys
import timeit
from pathlib import Path

import cv2

cfg_path, input_size, source = Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
model = cv2.dnn.DetectionModel(str(cfg_path), str(cfg_path.with_suffix(".weights")))
model.setInputParams(1 / 255, (input_size, input_size), swapRB=True)
if sys.argv[4:]:
    import av  # OpenCV's wheels have no H.264 encoder

    capture = cv2.VideoCapture(str(source))
    with av.open(sys.argv[4], "w") as output:
        stream = output.add_stream("libx264", 30, {"preset": sys.argv[5]})
        stream.codec_context.width = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
        stream.codec_context.height = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
        while (frame := capture.read()[1]) is not None:
            for class_id, _, box in zip(*model.detect(frame, 0.25, 0.45), strict=True):
                cv2.rectangle(frame, box, (0, 255, 0), 3)
                cv2.putText(frame, str(class_id), box[:2], cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 255, 0))
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        output.mux(stream.encode(None))
elif source.suffix == ".mp4":
    capture = cv2.VideoCapture(str(source))
    while (frame := capture.read()[1]) is not None:
        print(len(model.detect(frame, 0.25, 0.45)[2]))
else:
    image = cv2.imread(str(source))
    for line in sys.stdin:
        times = timeit.repeat(lambda: model.detect(image, 0.25, 0.45), number=1, repeat=int(line))
        print(statistics.median(times), flush=True)
