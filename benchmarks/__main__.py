"""Run the benchmarks, and rewrite their tables in docs/benchmarks.md."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import accuracy, cameras, detection, features, inputs, inspection, speed

SECTIONS = {
    "arrays": detection.measure_array_latency,
    "ordinary": detection.measure_instruction_sets,
    "forward": detection.measure_dnn_forward,
    "around": speed.measure_processing_overhead,
    "commands": detection.measure_detect_command,
    "video": speed.measure_video,
    "cameras": cameras.measure_cameras,
    "start": speed.measure_startup,
    "memory": speed.measure_memory,
    "training": speed.measure_training,
    "scale": speed.measure_large_datasets,
    "growth": speed.measure_train_eval_scaling,
    "features": features.measure_features,
    "exports": features.measure_exports,
    "precision": accuracy.compare_precisions,
    "default": accuracy.compare_default_precision,
    "tiling": accuracy.compare_tiling,
    "boards": inspection.compare_stitched_boards,
    "thresholds": inspection.check_thresholds,
    "coverage": inspection.measure_interval_coverage,
    "comparison": inspection.measure_comparison_cost,
    "export": accuracy.compare_onnx_export,
    "engines": accuracy.compare_engines,
}
DOCUMENT_PATH = Path(__file__).parents[1] / "docs/benchmarks.md"

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
section_names = parser.parse_args().sections or list(SECTIONS)
if not inputs.DATA_DIRECTORY.is_dir():
    parser.error(f"the directory of models and images, {inputs.DATA_DIRECTORY}, does not exist")
if section_names[1:]:
    # One process per section: a heap that an earlier section has grown causes fewer page faults.
    for name in section_names:
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)
else:
    header, *rows = SECTIONS[section_names[0]]()
    table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
    print(table, flush=True)
    table_pattern = re.compile(f"(?<=<!-- {section_names[0]} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    document = table_pattern.sub(table, DOCUMENT_PATH.read_text("utf-8"), count=1)
    DOCUMENT_PATH.write_text(document, "utf-8")
