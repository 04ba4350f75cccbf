import re
from pathlib import Path

import cv2


def test_demo_command_trains_accurate_model_and_rejects_nonempty_directory(run_cli):
    result = run_cli("demo")
    assert result.status == 0
    assert float(re.search(r"AP50 ([\d.]+) on unseen images", result.out)[1]) > 0.95
    assert len(list(Path("runs/demo/found").glob("*.jpg"))) == 40
    assert "not an empty directory" in run_cli("demo", "--out", "runs/demo").err


def test_explain_command_writes_three_nonblank_images(run_cli, trained_run, shapes_data):
    paths = run_cli("explain", trained_run, shapes_data, "--out", "o").out.split()
    assert [Path(path).name for path in paths] == ["network.png", "anchors.png", "slots.png"]
    assert all(cv2.imread(path).std() > 10 for path in paths)
