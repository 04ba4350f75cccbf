"""Builders of small models, images and videos, and helpers shared by the tests."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from scipy.optimize import linear_sum_assignment

from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_keys
from darknet_py.network.graph import build_graph
from darknet_py.network.training_config import read_plan
from darknet_py.network.weights import Weights

REFERENCE_DIRECTORY = Path(__file__).parent / "recorded"

seeded_settings = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

# The output of AlexeyAB's Darknet for dog.jpg: score, left, top, width, height.
DOG_DETECTIONS = {
    "dog": (0.81, 124, 220, 258, 298),
    "car": (0.71, 465, 83, 222, 89),
    "truck": (0.62, 470, 81, 219, 95),
    "bicycle": (0.38, 229, 196, 330, 249),
}

SMALL_CFG_TEXT = """[net]
width=64
height=64
channels=3
batch=4
max_batches=20
hue=0.1

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[convolutional]
batch_normalize=1
filters=16
size=3
stride=2
pad=1
activation=leaky

[convolutional]
batch_normalize=1
filters=16
size=3
stride=2
pad=1
activation=leaky

[dropout]
probability=0.1

[convolutional]
filters=16
size=1
activation=linear

[yolo]
mask=2,3
anchors=8,8, 12,12, 18,18, 26,26
num=4
classes=3

[route]
layers=3

[upsample]

[route]
layers=-1,2

[convolutional]
filters=16
size=1
activation=linear

[yolo]
mask=0,1
anchors=8,8, 12,12, 18,18, 26,26
num=4
classes=3
"""


def parse_graph(text):
    return build_graph(Config(text, "t.cfg"))


def create_cfg_text(layers, width=32, height=24, channels=3):
    """Return cfg text for `layers`, written as "[convolutional] filters=4 [maxpool] ..."."""
    return f"[net] width={width} height={height} channels={channels} {layers}".replace(" ", "\n")


def create_random_weights(graph, seed=0):
    random = np.random.default_rng(seed)

    def create_array(name, shape):
        if name == "kernel":
            return random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        return (
            random.uniform(0.5, 1.5, shape)
            if name in ("scale", "variance")
            else random.normal(0, 0.2, shape)
        )

    nodes = [node for node in graph.nodes if node.arrays]
    return Weights(
        {
            node.index: {
                name: create_array(name, shape).astype("f") for name, shape in node.arrays.items()
            }
            for node in nodes
        }
    )


def write_model(path, text):
    path.write_text(text)
    graph = parse_graph(text)
    create_random_weights(graph).save(path.with_suffix(".weights"))
    if graph.heads and graph.classes == 3:
        path.with_suffix(".names").write_text("circle\nsquare\ntriangle\n")
    return path


def create_image(width=80, height=60, seed=0):
    coarse_image = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return cv2.resize(coarse_image, (width, height))


def write_random_image(path, width=80, height=60, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        cv2.imencode(path.suffix.lower(), create_image(width, height, seed))[1].tobytes()
    )
    return path


def write_video(path, frame_count, rate=12.5, size=(80, 60), draw=None, audio_seconds=0, **options):
    """Write H.264 with a key frame every 10 frames. `draw` maps a frame index to an image."""
    with av.open(str(path), "w", container_options=options) as container:
        video_stream = container.add_stream(
            "libx264", Fraction(rate), {"g": "10", "preset": "veryfast"}
        )
        video_stream.codec_context.width, video_stream.codec_context.height = size
        audio_stream = container.add_stream("aac", 8000) if audio_seconds else None
        for frame_index in range(frame_count):
            image = draw(frame_index) if draw else create_image(*size, seed=frame_index)
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(video_stream.encode(None))
        if audio_stream:
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * audio_seconds), "f"), "fltp", "mono"
            )
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio_stream.encode(silence) + audio_stream.encode(None))
    return path


def count_frames(path):
    capture, frame_count = cv2.VideoCapture(str(path)), 0
    while capture.read()[0]:
        frame_count += 1
    return frame_count


@contextmanager
def simulate_full_disk(max_bytes=4096):
    """Limit the size of written files to `max_bytes`."""
    resource = pytest.importorskip("resource", reason="requires Unix's file size limit")
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        signal.signal(signal.SIGXFSZ, previous_handler)


requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals or files")
CONV_SECTION = "[convolutional] batch_normalize=1 filters=8 size=3 pad=1 activation=leaky"


def create_plan(**overrides):
    return read_plan(build_graph(set_keys(Config(SMALL_CFG_TEXT), overrides)), [])


def draw_moving_shapes(frame_index):
    """Return a frame of a video in which a circle moves right and, from frame 20, a square left."""
    image = np.full((256, 256, 3), 50, np.uint8)
    if not 14 <= frame_index < 17:  # the circle is occluded for 3 frames
        cv2.circle(image, (40 + 4 * frame_index, 60), 30, (255, 200, 80), cv2.FILLED, cv2.LINE_AA)
    if frame_index >= 20:
        left = 250 - 4 * frame_index
        cv2.rectangle(image, (left, 150), (left + 60, 210), (80, 255, 120), cv2.FILLED)
    return image


def assert_same_rows(actual, expected, atol):
    """Compare rows in any order, without sorting: rounding could swap two nearly equal rows."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    distances = abs(actual[:, None] - expected).max(axis=2)
    actual_indices, expected_indices = linear_sum_assignment(distances)
    np.testing.assert_allclose(actual[actual_indices], expected[expected_indices], atol=atol)


def run_with_torchrun(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback_options = [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    env = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    command = [*torchrun, *loopback_options, *arguments]
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process
