"""One plain torch module for each type of layer."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from math import inf

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from darknet_py.network import layers
from darknet_py.network.graph import Node
from darknet_py.network.heads import HEAD_TYPES
from darknet_py.network.layers import BATCH_NORM_EPS, Shape


class FunctionalActivation(nn.Module):
    """An activation that torch has no module for."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def extra_repr(self) -> str:
        return self.function.__name__

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def hard_mish(x: Tensor) -> Tensor:
    return 0.5 * x * (x + 2).clamp(0, 2)


def ramp(x: Tensor) -> Tensor:
    return x.relu() + 0.1 * x


def loggy(x: Tensor) -> Tensor:
    return 2 * x.sigmoid() - 1


# An activation's input has no other reference, so in-place operation is safe.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "relie": partial(nn.LeakyReLU, 0.01, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "relu6": nn.ReLU6,
    "logistic": nn.Sigmoid,
    "tanh": nn.Tanh,
    "hardtan": nn.Hardtanh,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": partial(nn.GELU, "tanh"),
    "swish": nn.SiLU,
    "mish": nn.Mish,
    "hard_mish": partial(FunctionalActivation, hard_mish),
    "ramp": partial(FunctionalActivation, ramp),
    "loggy": partial(FunctionalActivation, loggy),
}


class ConvBlock(nn.Sequential):
    """A [convolutional] layer: `conv`, then `norm` if it has one, then `activation`."""

    conv: nn.Conv2d

    def __init__(self, node: Node) -> None:
        layer = node.layer
        assert isinstance(layer, layers.Conv | layers.Connected)
        submodules: dict[str, nn.Module] = {
            "conv": self.create_conv(node, not layer.batch_normalize)
        }
        if layer.batch_normalize:
            submodules["norm"] = nn.BatchNorm2d(node.shape.c, BATCH_NORM_EPS)
        submodules["activation"] = ACTIVATIONS[layer.activation]()
        super().__init__(OrderedDict(submodules))

    @staticmethod
    def create_conv(node: Node, has_bias: bool) -> nn.Conv2d:
        layer = node.layer
        assert isinstance(layer, layers.Conv)
        input_channels = node.arrays["kernel"][1] * layer.groups
        geometry = (layer.size, layer.stride, layer.padding, layer.dilation, layer.groups)
        return nn.Conv2d(input_channels, layer.filters, *geometry, bias=has_bias)


class Connected(ConvBlock):
    """A [connected] layer, computed as a 1x1 convolution of the flattened input."""

    @staticmethod
    def create_conv(node: Node, has_bias: bool) -> nn.Conv2d:
        output_count, input_count = node.arrays["kernel"]
        return nn.Conv2d(input_count, output_count, 1, bias=has_bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.reshape(input.shape[0], -1, 1, 1))


class PlainLayer(nn.Module):
    """A layer without a kernel. Subclasses declare the type of `layer`."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.layer = node.layer
        if hasattr(node.layer, "activation"):
            self.activation = ACTIVATIONS[node.layer.activation]()

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in vars(self.layer).items())

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return x


class MaxPool(PlainLayer):
    layer: layers.MaxPool

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        layer, padding = self.layer, self.layer.padding_before
        bottom = right = layer.padding_after  # valid for any input size, as a traced graph requires
        if not torch.compiler.is_compiling():
            bottom, right = layer.compute_overhang(*x.shape[2:])
        # torch's padding is symmetric. It avoids a copy, so use it if the windows are the same.
        is_unpadded = padding == 0 and (bottom, right) == (0, 0)
        is_symmetric = padding == layer.padding_after and padding <= layer.size // 2
        if not (is_unpadded or is_symmetric):
            x, padding = F.pad(x, (padding, right, padding, bottom), value=-inf), 0
        return F.max_pool2d(x, layer.size, layer.stride, padding)


class AvgPool(PlainLayer):
    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True)


class Route(PlainLayer):
    layer: layers.Route

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        maps = [x, *others]
        if self.layer.groups > 1:
            maps = [tensor[:, self.layer.get_channel_slice(tensor.shape[1])] for tensor in maps]
        return torch.cat(maps, 1) if others else maps[0]


class Shortcut(PlainLayer):
    layer: layers.Shortcut

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        for addend in others:
            if addend.shape != x.shape:
                shapes = Shape(*x.shape[1:]), Shape(*addend.shape[1:])
                addend = addend[:, *self.layer.get_overlap_slices(*shapes)]
                addend = F.pad(addend, (0, 0, 0, 0, 0, x.shape[1] - addend.shape[1]))
            x = x + addend
        return self.activation(x)


class Product(PlainLayer):
    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return self.activation(x * others[0])


class Upsample(PlainLayer):
    layer: layers.Upsample

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=self.layer.stride)
        return x if self.layer.scale == 1 else x * self.layer.scale


class Reorg(PlainLayer):
    layer: layers.Reorg3d

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        shape = Shape(*x.shape[1:])
        x = x.reshape(-1, *self.layer.get_view_shape(shape)).permute(self.layer.permutation)
        return x.reshape(-1, *self.layer.get_output_shape(shape))


class Dropout(PlainLayer):
    layer: layers.Dropout

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return F.dropout(x, self.layer.probability, self.training)


class Softmax(PlainLayer):
    layer: layers.Softmax

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        logits = x.reshape(x.shape[0], self.layer.groups, -1) / self.layer.temperature
        if self.training:  # the loss takes the logarithm, which needs more than 16 bits
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits.softmax(-1).reshape(x.shape)


MODULES: dict[type[layers.Layer], Callable[[Node], nn.Module]] = {
    layers.Conv: ConvBlock,
    layers.Connected: Connected,
    layers.MaxPool: MaxPool,
    layers.AvgPool: AvgPool,
    layers.Route: Route,
    layers.Shortcut: Shortcut,
    layers.Sam: Product,
    layers.ScaleChannels: Product,
    layers.Upsample: Upsample,
    layers.Reorg: Reorg,
    layers.Reorg3d: Reorg,
    layers.Dropout: Dropout,
    layers.Softmax: Softmax,
    # These are the identity: decoding and the loss take the raw feature maps.
    **dict.fromkeys((layers.Cost, *HEAD_TYPES), PlainLayer),
}
