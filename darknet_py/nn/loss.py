"""A network's loss: the per-image mean of the summed head losses, or one loss for all heads."""

import numpy as np
import torch
from torch import Tensor, nn

from darknet_py.base.errors import DarknetError
from darknet_py.network.graph import Graph
from darknet_py.network.loss_settings import LossSettings, read_loss_settings
from darknet_py.network.settings import ALIGNED, read_loss_name
from darknet_py.network.sizes import Size, parse_size
from darknet_py.network.training_config import require_trainable
from darknet_py.nn.darknet import unwrap_model
from darknet_py.yolo.head_output import read_head_outputs
from darknet_py.yolo.losses.aligned import compute_aligned_loss
from darknet_py.yolo.losses.registry import get_loss_function, get_loss_names
from darknet_py.yolo.losses.terms import LossTerms
from darknet_py.yolo.targets import Targets


class Loss(nn.Module):
    """A model's loss, with the settings in its cfg. Heads that the cfg freezes are excluded.

    Args:
        model: A `Darknet` module, which may be wrapped by DDP or torch.compile.
        name: The name of a loss, which overrides the cfg's.

    Raises:
        DarknetError: `model` has no trainable detection head, or a head does not support `name`.
    """

    def __init__(self, model: nn.Module, name: str | None = None) -> None:
        super().__init__()
        self._networks = [unwrap_model(model)]  # in a list, it is not registered as a submodule
        graph = self.graph
        if not graph.heads:
            hint = "a classifier outputs probabilities; compute their cross-entropy"
            raise DarknetError(graph.config.source, "the model has no detection head", hint)
        require_trainable(graph)
        self.name = read_loss_name(graph.get_section_reader()) if name is None else name
        for head in graph.heads.values():
            if self.name not in (supported_names := get_loss_names(head)):
                message = f"expected one of {', '.join(supported_names)} for [{head.section}]"
                raise DarknetError("loss", f"{message}, got {self.name!r}")
        heads = graph.trainable_heads
        self.settings = [
            read_loss_settings(graph.get_section_reader(index), head)
            for index, head in heads.items()
        ]

    @property
    def graph(self) -> Graph:
        """The model's current graph. `load_weights` can correct its mask."""
        return self._networks[0].graph

    def forward(
        self,
        maps: list[Tensor],
        targets: Tensor | np.ndarray,
        size: Size | None = None,
        seen: int | None = None,
    ) -> LossTerms:
        """Compute the loss of one batch.

        Args:
            maps: The model's output.
            targets: (N, 6) rows of image index, class, cx, cy, w, h, in fractions of the input.
            size: The input size. It is required only if it is neither the cfg's size nor an
                integer number of grid cells.
            seen: The number of images trained on so far. [region] has an additional term for the
                first 12,800.

        Returns:
            The box, objectness and class terms. Each is a mean over the images, or with `aligned`
            over the positive predictions.

        Raises:
            DarknetError: `maps`, `targets` or `size` is invalid.
        """
        outputs = read_head_outputs(
            self.graph, maps, None if size is None else parse_size(size), seen
        )
        outputs = outputs[-len(self.settings) :]  # frozen heads come first
        image_count = len(maps[0])
        rows = targets.detach().cpu().double().numpy() if isinstance(targets, Tensor) else targets
        batch_targets = Targets.from_rows(np.asarray(rows), image_count, self.graph.classes)
        if self.name == ALIGNED:
            return compute_aligned_loss(outputs, batch_targets)
        total = outputs[0].predictions.new_zeros(len(LossTerms._fields))
        for output, settings in zip(outputs, self.settings, strict=True):
            terms = get_loss_function(output.head, self.name)(output, batch_targets, settings)
            weight = settings.delta_normalizer if isinstance(settings, LossSettings) else 1
            total = total + weight * torch.stack(terms)
        return LossTerms(*(total / image_count))
