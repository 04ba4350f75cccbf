import json
from pathlib import Path

import numpy as np
import pytest
from builders import write_random_image

from darknet_py import fit_anchors, open_model


def test_anchors_command_is_deterministic_and_writes_plot(run_cli, shapes_data):
    outputs = [
        run_cli("anchors", shapes_data, "--count", 4, "--json", "--out", "o").out for _ in range(2)
    ]
    assert outputs[0] == outputs[1] and len(json.loads(outputs[0])["anchors"]) == 4
    assert Path("o/anchors.png").is_file()


def test_anchors_command_compares_with_model_anchors_and_writes_cfg(run_cli, small_cfg):
    for image_index, box_size in enumerate((2, 4, 13, 52)):  # in pixels of the model's 64x64 input
        write_random_image(Path(f"d/{image_index}.jpg"))
        Path(f"d/{image_index}.txt").write_text(f"0 0.5 0.5 {box_size / 64} {box_size / 64}")
    result = json.loads(
        run_cli("anchors", "d", "--model", small_cfg, "--out", "n.cfg", "--json").out
    )
    expected_model_ious = (2 / 8) ** 2, (4 / 8) ** 2, (12 / 13) ** 2, (26 / 52) ** 2
    assert (result["mean_iou"], result["model_mean_iou"]) == pytest.approx(
        (1, np.mean(expected_model_ious))
    )
    heads = open_model("n.cfg").graph.heads.values()
    assert [head.masked_anchors for head in heads] == [((13, 13), (52, 52)), ((2, 2), (4, 4))]
    assert "add --model" in run_cli("anchors", "d", "--out", "n.cfg").err


def test_fit_anchors_reaches_min_mean_iou_on_bccd(shared_directory):
    assert fit_anchors(shared_directory / "bccd").mean_iou >= 0.884
