"""Classification with networks that end in softmax, such as Darknet-53."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darknet_py.base.errors import DarknetError, enforce_limit
from darknet_py.base.parallel import get_core_count
from darknet_py.engines.engine import require_finite
from darknet_py.inference.detections import Detections
from darknet_py.inference.runner import Runner
from darknet_py.inference.streaming import Pipeline
from darknet_py.media.arrays import swap_red_and_blue
from darknet_py.media.images import load_image, read_image
from darknet_py.media.resizing import Resize
from darknet_py.network import limits
from darknet_py.network.graph import Graph


class ClassScore(NamedTuple):
    class_id: int
    name: str
    confidence: float


class Classifier(Runner):
    def _check_graph(self, graph: Graph) -> None:
        if not graph.softmax:
            hint = "use `detect` for a network with [yolo] heads"
            raise DarknetError(graph.config.source, "the network does not end in [softmax]", hint)

    def __call__(self, image: Any, top: int = 5, *, rgb: bool = False) -> list[ClassScore]:
        """Classify one image.

        Args:
            image: An image in any form that `Detector` accepts.
            top: The number of classes to return.
            rgb: Whether an array is in RGB order instead of BGR.

        Returns:
            The `top` most probable classes, in descending order of confidence.

        Raises:
            DarknetError: `image` is unreadable or invalid, or the output is not finite.
        """
        scores = self.predict_probabilities(image, rgb=rgb)
        class_ids = np.argsort(-scores, kind="stable")[:top].tolist()
        return [
            ClassScore(class_id, self.names[class_id], float(scores[class_id]))
            for class_id in class_ids
        ]

    def detect_classes(self, path: Path) -> Detections:
        """Classify an image file, and return the result as detections.

        Args:
            path: The image file.

        Returns:
            The five most probable classes, each with a box that covers the full image.

        Raises:
            DarknetError: The file is unreadable or invalid, or the output is not finite.
        """
        return self.create_pipeline().process_item(path)

    def create_pipeline(self) -> Pipeline[Any, Detections]:
        """Return the stages of `detect_classes`, to run them on many files."""

        def prepare_file(path: Path) -> tuple[np.ndarray, int, int, str]:
            image = read_image(path, self.graph.input.c)
            return self._crop_center(image), image.shape[1], image.shape[0], str(path)

        def classify_batch(inputs: Sequence[Any], _throughput: bool) -> list[Detections]:
            probabilities = self._run_network([crop for crop, *_ in inputs])
            results = []
            for scores, (_, width, height, source) in zip(probabilities, inputs, strict=True):
                class_ids = np.argsort(-scores, kind="stable")[:5]
                boxes = np.tile(np.array([0, 0, width, height], np.float32), (len(class_ids), 1))
                scored_boxes = boxes, scores[class_ids].astype(float), class_ids
                results.append(Detections(*scored_boxes, self.names, width, height, source))
            return results

        return Pipeline(prepare_file, classify_batch, self.engine.batch_size, get_core_count())

    def predict_probabilities(self, image: Any, *, rgb: bool = False) -> np.ndarray:
        """Compute the probability of every class for one image.

        Args:
            image: An image in any form that `Detector` accepts.
            rgb: Whether an array is in RGB order instead of BGR.

        Returns:
            A (classes,) array, indexed by class id.

        Raises:
            DarknetError: `image` is unreadable or invalid, or the output is not finite.
        """
        return self._run_network([self._crop_center(load_image(image, self.graph.input.c, rgb))])[0]

    def _run_network(self, crops: list[np.ndarray]) -> np.ndarray:
        maps = self.engine(np.stack(crops))
        require_finite(maps, self.graph, self.engine.precision)
        return maps[0].reshape(len(crops), -1)

    def _crop_center(self, image: np.ndarray) -> np.ndarray:
        """As AlexeyAB's Darknet does, resize to cover the input size, and crop. Return RGB."""
        input_width, input_height = self.graph.input.size
        height, width = image.shape[:2]
        scaled_size = (
            max(input_width, width * input_height // height),
            max(input_height, height * input_width // width),
        )
        enforce_limit(
            "image",
            "pixels after resizing",
            scaled_size[0] * scaled_size[1],
            limits.MAX_IMAGE_PIXELS,
        )
        left, top = (scaled_size[0] - input_width) // 2, (scaled_size[1] - input_height) // 2
        resized = Resize((width, height), scaled_size, scaled_size).resize_image(image)
        crop = resized[top : top + input_height, left : left + input_width]
        return swap_red_and_blue(crop)
