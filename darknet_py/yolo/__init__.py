"""The YOLO method. Reading order: boxes, box_coder, nms, anchors, assignment and losses."""

CONF = 0.25
IOU = 0.45
EVAL_CONF = 0.001  # AP counts low-confidence detections too: at 0.5 it would be far lower
TILE_OVERLAP = 0.25  # of a tile's side length
