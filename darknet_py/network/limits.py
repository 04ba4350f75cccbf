"""Input limits, each far above realistic use, so that invalid input fails early."""

MAX_CFG_BYTES = 1_000_000
MAX_LAYERS = 2_000
MAX_PARAMETERS = 1_000_000_000
MAX_INPUT_SIDE = 8_192
MAX_LAYER_VALUES = 2**31  # one layer's output for one image
MAX_IMAGE_PIXELS = 170_000_000
MAX_CLASSES = 100_000
MAX_ANCHORS = 100
MAX_NMS_BOXES = 10_000  # candidates beyond this limit or the next are dropped, lowest scores first
MAX_NMS_SCORES = 100_000
