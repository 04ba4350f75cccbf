import csv
import io
import json
from pathlib import Path

import pytest
from cell_detector import write_cell_detector, write_cell_image

from darknet_py import DarknetError, Detector

# The scores are sigmoid(-1) = 0.27, sigmoid(1) = 0.73 and sigmoid(-2) = 0.12.
CELLS = [(0, 0, 0, 112, True), (2, 0, 0, 144, True), (4, 0, 1, 96, True)]


@pytest.fixture
def detector():
    write_cell_image("a.png", CELLS)
    return Detector(write_cell_detector(), precision="fp32")


@pytest.mark.parametrize(
    ("conf", "expected"),
    [
        ({"red": 0.5, "green": 0.1}, [16, 32]),
        ({1: 0.1}, [16, 0, 32]),
        (" Red = 0.5 , green=.1,", [16, 32]),
        ({}, [16, 0]),
    ],
)
def test_detector_applies_threshold_of_each_class(detector, conf, expected):
    assert detector("a.png", conf).xyxy[:, 0].round().tolist() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("is_versioned", [False, True])
def test_detect_command_reads_thresholds_file(run_cli, detector, encoding, is_versioned):
    document = {"red": 0.5, "green": 0.1}
    document = {"format": 1, "thresholds": document} if is_versioned else document
    Path("r=0.9.JSON").write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    result = json.loads(
        run_cli("detect", "cells.cfg", "a.png", "--conf", "r=0.9.JSON", "--json").out
    )
    assert [round(detection["xyxy"][0]) for detection in result["detections"]] == [16, 32]


@pytest.mark.parametrize(
    ("conf", "content", "message"),
    [
        ("rde=0.2", "", "no class 'rde'"),
        ("red=20", "", "between 0 and 1"),
        ("red=0,2", "", "expected CLASS=NUMBER, got '2'"),
        ("red=0.1,0=0.2", "", "two thresholds"),
        ("high", "", "between 0 and 1"),
        ("t.json", '{"red": 0.1, "red": 0.2}', "two thresholds"),
        ("t.json", '{"red": "0.1"}', "between 0 and 1"),
        ("t.json", '{"red": NaN}', "between 0 and 1"),
        ("t.json", "[0.1]", "expected a JSON object"),
        ("t.json", '{"format": 2, "thresholds": {}}', "format version 2"),
    ],
)
def test_detector_rejects_invalid_thresholds(detector, conf, content, message):
    Path("t.json").write_text(content)
    with pytest.raises(DarknetError, match=message):
        detector("a.png", conf)


def test_stream_tracks_with_threshold_of_each_class(detector):
    pytest.importorskip("trackers")
    *_, detections = detector.stream(["a.png"] * 6, {"red": 0.5, "green": 0.1}, track=True)
    assert detections.xyxy[:, 0].round().tolist() == [16, 32]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("@a", "'@a"),
        ("007", "'007"),
        ("1-2", "'1-2"),
        ("7", "7"),
        ('狗, "b"', '狗, "b"'),
    ],
)
def test_detect_command_prints_names_as_text_in_csv(run_cli, name, expected):
    write_cell_image("a.png", CELLS)
    write_cell_image("empty.png", [])
    model = write_cell_detector(names=(name, "green"))
    output = run_cli("detect", model, "empty.png", "a.png", "a.png", "--conf", 0.5, "--csv").out
    row, *_ = rows = list(csv.DictReader(io.StringIO(output)))
    assert rows == [row] * 2
    assert (row["source"], row["name"], row["frame"], row["x1"]) == ("a.png", expected, "", "16.0")
