import json
import shutil
from pathlib import Path

import lxml.html
import numpy as np
import pytest
from evaluation_builders import compute_pycocotools_metrics, create_evaluation
from pycocotools.coco import COCO

from darknet_py import check, evaluate, open_model
from darknet_py.datasets.formats.annotation import Box
from darknet_py.datasets.samples import BoxType

BASE_BOX = (100, 100, 200, 200)
LOW_IOU_BOX = (150, 100, 250, 200)  # IoU 0.33 with BASE_BOX
MEDIUM_IOU_BOX = (130, 100, 230, 200)  # IoU 0.54 with BASE_BOX
TRUE_POSITIVE_IMAGES = [([Box(1, 0, BASE_BOX)], [(*BASE_BOX, 0.9, 0)])] * 30
# These images keep the best score threshold at 0.3.
TRUE_POSITIVE_IMAGES += [([Box(1, 0, BASE_BOX)], [(*BASE_BOX, 0.3, 0)])] * 3


@pytest.mark.parametrize(
    ("labels", "rows", "error_type", "has_label_issue"),
    [
        ([], [(*BASE_BOX, 0.9, 0)], "false", True),
        ([], [(*BASE_BOX, 0.4, 0)], "false", False),
        ([Box(1, 0, BASE_BOX)], [(*BASE_BOX, 0.9, 0), (*MEDIUM_IOU_BOX, 0.9, 0)], "false", False),
        ([Box(1, 0, BASE_BOX)], [], "missed", True),
        ([Box(1, 0, BASE_BOX)], [(*BASE_BOX, 0.2, 1)], "missed", False),
        ([Box(1, 1, BASE_BOX)], [(*BASE_BOX, 0.9, 0)], "wrong class", True),
        ([Box(1, 1, BASE_BOX)], [(*BASE_BOX, 0.9, 0), (*BASE_BOX, 0.8, 1)], "wrong class", False),
        ([Box(1, 0, LOW_IOU_BOX)], [(*BASE_BOX, 0.9, 0)], "loose box", True),
        ([Box(1, 0, MEDIUM_IOU_BOX)], [(*BASE_BOX, 0.9, 0)], "loose box", True),
    ],
)
def test_evaluation_reports_error_type_and_label_issue(labels, rows, error_type, has_label_issue):
    (report,) = create_evaluation([(labels, rows), *TRUE_POSITIVE_IMAGES]).figures["worst"]
    (error,) = report["mistakes"]
    assert (report["source"], error["kind"]) == ("0.jpg", error_type)
    assert bool(error["label_fault"]) == has_label_issue


def test_evaluation_reports_no_errors_for_crowd_and_difficult_boxes():
    crowd_image = [Box(1, 0, (0, 0, 400, 400), BoxType.CROWD)], [(*BASE_BOX, 0.9, 0)]
    difficult_image = [Box(1, 0, BASE_BOX, BoxType.DIFFICULT)], []
    result = create_evaluation([crowd_image, difficult_image, *TRUE_POSITIVE_IMAGES])
    assert result.figures["worst"] == []


def test_evaluation_ranks_high_score_error_above_two_low_score_errors():
    images = [
        ([], [(*BASE_BOX, 0.4, 0), (*LOW_IOU_BOX, 0.4, 1)]),
        ([], [(*BASE_BOX, 0.9, 0)]),
        *TRUE_POSITIVE_IMAGES,
    ]
    reports = create_evaluation(images).figures["worst"]
    assert [report["source"] for report in reports] == ["1.jpg", "0.jpg"]


def test_evaluation_reports_no_label_issues_at_low_precision():
    false_positive_images = [([], [(*BASE_BOX, 0.9, 0)])] * 30
    reports = create_evaluation(false_positive_images + TRUE_POSITIVE_IMAGES).figures["worst"]
    assert len(reports) == 30
    assert not any(report["mistakes"][0]["label_fault"] for report in reports)


def test_eval_command_reports_injected_label_error_and_escapes_html(
    run_cli, trained_run, shapes_data
):
    names = ("<script>a</script>", "\"b\" & '猫'", "{{ 7*7 }}")
    shutil.copytree(shapes_data / "test", "data")
    Path("data/classes.txt").write_text("\n".join(names), "utf-8")
    Path("data/003.jpg").rename("data/<img src=x>.jpg")
    label_path = Path("data/003.txt").rename("data/<img src=x>.txt")
    rows = [row.split(" ", 1) for row in label_path.read_text().splitlines()]
    label_path.write_text("".join(f"{(int(class_id) + 1) % 3} {box}\n" for class_id, box in rows))
    result = run_cli(
        "eval", trained_run, "data", "--names", "data/classes.txt", "--out", "data/out", "--json"
    )
    worst_report = json.loads(result.out)["worst"][0]
    assert worst_report["source"] == "data/<img src=x>.jpg"
    assert worst_report["mistakes"][0]["label"]["where"].startswith(f"{label_path}:")

    page = lxml.html.parse("data/out/report.html").getroot()
    assert not page.xpath("//script") and page.xpath("//h3/bdi")[0].text == worst_report["source"]
    assert all(url.startswith(("data:image/", "#")) for _, _, url, _ in page.iterlinks())
    assert set(names) <= {element.text for element in page.xpath("//td/bdi")}
    assert "the label's class is probably wrong" in page.xpath("//table")[1].text_content()
    # Dataset discovery ignores the output files in data/out.
    assert check(data="data").parts["all"]["images"] == 20


def test_evaluation_save_reproduces_ap_in_pycocotools_with_duplicate_file_names(
    trained_run, shapes_data
):
    for camera, split in (("one", "test"), ("two", "valid")):
        shutil.copytree(shapes_data / split, f"data/{camera}")
    Path("data/classes.txt").write_text("\n".join(open_model(trained_run).names))
    result = evaluate(trained_run, "data")
    result.save("out")
    ground_truth = COCO("out/ground_truth.json")
    assert len(ground_truth.imgs) == 40
    expected = compute_pycocotools_metrics(ground_truth, "out/detections.json")
    np.testing.assert_allclose(expected[:2], [result.ap, result.ap50], atol=1e-6)
