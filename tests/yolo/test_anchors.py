import numpy as np
import pytest

from darknet_py import DarknetError
from darknet_py.yolo.anchors import cluster_anchors


def test_cluster_anchors_recovers_cluster_centres_and_rejects_too_few_boxes():
    centres = np.array([(10, 20), (60, 40), (200, 300)])
    shapes = np.repeat(centres, 99, 0) * np.tile(np.linspace(0.9, 1.1, 99), 3)[:, None]
    assert cluster_anchors(shapes, 3).anchors.tolist() == centres.tolist()
    assert cluster_anchors(np.full((20, 2), 7.0), 5).mean_iou == pytest.approx(1)
    with pytest.raises(DarknetError, match="9 anchors cannot be fitted to 3 boxes"):
        cluster_anchors(centres, 9)


def test_cluster_anchors_keeps_small_anchors_distinct_and_warns_about_duplicates(caplog):
    shapes = np.repeat([(4.1, 4.1), (4.4, 4.4), (9, 9)], 5, 0)
    assert cluster_anchors(shapes, 3).anchors.tolist() == [[4.1, 4.1], [4.4, 4.4], [9, 9]]
    cluster_anchors(shapes, 4)
    assert "only 3 different shapes" in caplog.text
