"""Backward compatibility: files written by a released version load without data loss."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import REFERENCE_DIRECTORY

from darknet_py import evaluate, open_model, resume


@pytest.fixture(autouse=True)
def version1_files(isolate_environment):
    shutil.unpack_archive(REFERENCE_DIRECTORY / "version1.zip")


@pytest.mark.parametrize("model", ["run", "model.pt", "model.onnx"])
def test_evaluate_reproduces_recorded_metrics_for_version1_model(model):
    expected = json.loads(Path("scores.json").read_text())[model]
    result = evaluate(model, "data", split="valid")
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, abs=1e-6)


def test_resume_reproduces_recorded_weights_for_version1_run():
    previous_rows = Path("run/metrics.csv").read_text()
    resume("run", "data")
    assert Path("run/metrics.csv").read_text().startswith(previous_rows)
    actual, expected = (
        open_model("run/model.cfg", path).read_weights()
        for path in ("run/last.weights", "finished.weights")
    )
    assert actual.header == expected.header
    for layer_index, arrays in expected.layers.items():
        for name, array in arrays.items():
            np.testing.assert_allclose(
                actual.layers[layer_index][name], array, rtol=1e-3, atol=1e-3
            )
