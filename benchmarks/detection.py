"""Detection speed against baselines, each in a separate process.

Each public function yields the rows of one table.
"""

from statistics import median

from benchmarks import inputs
from benchmarks.timing import (
    DARKNET_PY_CLI,
    DARKNET_PY_WORKER,
    OPENCV_BASELINE,
    OPENVINO_BASELINE,
    format_milliseconds,
    format_speedup,
    make_process_timer,
    run_interleaved,
    time_workers,
)
from darknet_py import open_model


def measure_array_latency():
    yield (
        "ms",
        "OpenCV 4.14",
        "OpenVINO",
        "darknet_py",
        "speedup over OpenCV, OpenVINO",
        "OpenVINO, fp32",
        "darknet_py, fp32",
        "fp32 speedup over OpenCV, OpenVINO",
    )
    for name in ("yolov3", "yolov3-tiny", "yolov4-tiny", "yolo-fastest-xl"):
        cfg_path = inputs.get_cfg_path(name)
        onnx_path = inputs.make_onnx_model(name, "raw") / "model.onnx"
        graph = open_model(cfg_path).graph
        commands = (
            (*OPENCV_BASELINE, cfg_path, graph.input.w, inputs.IMAGE_PATH),
            (*OPENVINO_BASELINE, onnx_path, inputs.IMAGE_PATH),
            (*DARKNET_PY_WORKER, cfg_path, inputs.IMAGE_PATH, "auto"),
            (*OPENVINO_BASELINE, onnx_path, inputs.IMAGE_PATH, "f32"),
            (*DARKNET_PY_WORKER, cfg_path, inputs.IMAGE_PATH, "fp32"),
        )
        opencv_times, *worker_times = time_workers(commands, _get_call_count(name))
        cells = []
        for openvino_times, darknet_py_times in (worker_times[:2], worker_times[2:]):
            cells += (
                format_milliseconds(openvino_times),
                format_milliseconds(darknet_py_times),
                f"{format_speedup(opencv_times, darknet_py_times)}, "
                f"{format_speedup(openvino_times, darknet_py_times, 2)}",
            )
        yield f"{name} {graph.input.w}", format_milliseconds(opencv_times), *cells


def measure_instruction_sets():
    yield "ms", "OpenCV 4.14", "darknet_py with AVX2, fp32", "darknet_py with VNNI, int8"
    for name in ("yolov3", "yolov3-tiny"):
        cfg_path = inputs.get_cfg_path(name)
        int8_path = inputs.make_int8_model(name, 0) / "model.onnx"
        avx2_worker = "env", "ONEDNN_MAX_CPU_ISA=AVX2", *DARKNET_PY_WORKER
        commands = (
            (*OPENCV_BASELINE, cfg_path, 416, inputs.IMAGE_PATH),
            (*avx2_worker, cfg_path, inputs.IMAGE_PATH, "fp32"),
            (*DARKNET_PY_WORKER, int8_path, inputs.IMAGE_PATH, "auto"),
        )
        opencv_times, *worker_times = time_workers(commands, _get_call_count(name))
        cells = (_format_time_and_speedup(opencv_times, times) for times in worker_times)
        yield name, format_milliseconds(opencv_times), *cells


def measure_dnn_forward():
    yield "ms", "OpenCV 4.14", "`compat.dnn`"
    for name in ("yolov3", "yolov3-tiny"):
        arguments = DARKNET_PY_WORKER[1], inputs.get_cfg_path(name), inputs.IMAGE_PATH, "forward"
        commands = (OPENCV_BASELINE[0], *arguments), (DARKNET_PY_WORKER[0], *arguments)
        opencv_times, darknet_py_times = time_workers(commands, _get_call_count(name))
        yield (
            name,
            format_milliseconds(opencv_times),
            _format_time_and_speedup(opencv_times, darknet_py_times),
        )


def measure_detect_command():
    yield "seconds", "OpenVINO loop", "`detect`", "speedup"
    for name, title, source in (
        ("yolov3-tiny", "600 JPEGs", inputs.make_jpegs(600)),
        ("yolov3-tiny", "30 images of 12 megapixels", inputs.make_large_jpegs(30)),
        ("yolov3-tiny", "600 frames of 640x360", inputs.make_video(600, 640, 360) / "clip.mp4"),
        ("yolov3", "100 JPEGs", inputs.make_jpegs(100)),
        ("yolov3", "100 frames of 640x360", inputs.make_video(100, 640, 360) / "clip.mp4"),
    ):
        onnx_path = inputs.make_onnx_model(name, "centres") / "model.onnx"
        cfg_path = inputs.get_cfg_path(name)
        timers = {
            "baseline": make_process_timer(*OPENVINO_BASELINE, onnx_path, source),
            "darknet_py": make_process_timer(*DARKNET_PY_CLI, "detect", cfg_path, source),
        }
        baseline_times, darknet_py_times = run_interleaved(timers, 2).values()
        yield (
            f"{name}, {title}",
            f"{median(baseline_times):.1f}",
            f"{median(darknet_py_times):.1f}",
            format_speedup(baseline_times, darknet_py_times, 2),
        )


def _format_time_and_speedup(baseline_times, times):
    return f"{format_milliseconds(times)} ({format_speedup(baseline_times, times)})"


def _get_call_count(model_name):
    return 2 if model_name == "yolov3" else 12
