"""YOLOv3 in Python and PyTorch, driven by Darknet's .cfg and .weights files."""

from importlib import import_module
from typing import TYPE_CHECKING

from darknet_py.base.dependency_errors import translate_import_errors
from darknet_py.base.errors import DarknetError
from darknet_py.base.process import limit_openmp_spin_count

__version__ = "0.7.0"

if TYPE_CHECKING:
    from darknet_py.base.parallel import using_threads
    from darknet_py.commands.cfg import write_cfg
    from darknet_py.commands.check import check
    from darknet_py.commands.demo import demo, draw_shapes
    from darknet_py.commands.explain import explain
    from darknet_py.commands.resume import resume
    from darknet_py.compression.shrink import shrink
    from darknet_py.conversion.converter import convert
    from darknet_py.datasets.anchors import fit_anchors, refit_anchors
    from darknet_py.datasets.factory import open_dataset
    from darknet_py.evaluation.evaluator import evaluate
    from darknet_py.inference.batch_postprocess import decode, suppress
    from darknet_py.inference.classifier import Classifier
    from darknet_py.inference.detections import Detections
    from darknet_py.inference.detector import Detector
    from darknet_py.models.model import open_model
    from darknet_py.nn.darknet import Darknet
    from darknet_py.nn.loss import Loss
    from darknet_py.training.callbacks import StopTraining
    from darknet_py.training.torch_dataset import DetectionDataset, collate
    from darknet_py.training.train import train

__all__ = [
    "Classifier",
    "Darknet",
    "DarknetError",
    "DetectionDataset",
    "Detections",
    "Detector",
    "Loss",
    "StopTraining",
    "check",
    "collate",
    "convert",
    "decode",
    "demo",
    "draw_shapes",
    "evaluate",
    "explain",
    "fit_anchors",
    "open_dataset",
    "open_model",
    "refit_anchors",
    "resume",
    "shrink",
    "suppress",
    "train",
    "using_threads",
    "write_cfg",
]

# Names are imported lazily, so that detection does not import torch, which takes two seconds.
_MODULE_BY_NAME = {
    "Classifier": "inference.classifier",
    "Darknet": "nn.darknet",
    "DetectionDataset": "training.torch_dataset",
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "Loss": "nn.loss",
    "StopTraining": "training.callbacks",
    "check": "commands.check",
    "collate": "training.torch_dataset",
    "convert": "conversion.converter",
    "decode": "inference.batch_postprocess",
    "demo": "commands.demo",
    "draw_shapes": "commands.demo",
    "evaluate": "evaluation.evaluator",
    "explain": "commands.explain",
    "fit_anchors": "datasets.anchors",
    "open_dataset": "datasets.factory",
    "open_model": "models.model",
    "refit_anchors": "datasets.anchors",
    "resume": "commands.resume",
    "shrink": "compression.shrink",
    "suppress": "inference.batch_postprocess",
    "train": "training.train",
    "using_threads": "base.parallel",
    "write_cfg": "commands.cfg",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'darknet_py' has no attribute {name!r}")
    with translate_import_errors(), limit_openmp_spin_count():
        return getattr(import_module(f"darknet_py.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
