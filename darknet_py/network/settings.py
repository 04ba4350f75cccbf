"""The cfg keys that only training reads. Field names are the keys; defaults are Darknet's."""

import math
from dataclasses import dataclass, fields
from typing import Self

from darknet_py.network.heads import HEAD_TYPES, Region
from darknet_py.network.loss_settings import LossSettings, RegionSettings
from darknet_py.network.section_reader import SectionReader

ALIGNED = "aligned"  # the only loss that is not a variant of YOLOv3's
LOSSES = ("darknet", "mse", "l1", ALIGNED)
POLICIES = ("constant", "steps", "step", "exp", "poly", "sigmoid", "random", "sgdr")


def read_loss_name(net: SectionReader) -> str:
    return net.read_choice("loss", "darknet", LOSSES)


@dataclass(frozen=True)
class Schedule:
    """The run length and optimizer keys of [net]. The last three are darknet_py extensions."""

    batch: int
    subdivisions: int
    max_batches: int
    learning_rate: float
    momentum: float
    decay: float
    adam: bool
    b1: float
    b2: float
    eps: float
    burn_in: int
    power: float
    policy: str
    steps: tuple[int, ...]
    scales: tuple[float, ...]
    step: int
    scale: float
    gamma: float
    learning_rate_min: float
    sgdr_cycle: int
    sgdr_mult: int
    ema_alpha: float
    loss: str
    seed: int
    frozen_statistics: float  # the final fraction of the run with frozen batch norm statistics

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys(*UNTRAINABLE["net"])
        max_batches = reader.read_integer("max_batches", 0, minimum=1)
        batch = reader.read_integer("batch", 1, minimum=1, maximum=100_000)
        schedule = cls(
            batch=batch,
            subdivisions=reader.read_integer("subdivisions", 1, minimum=1, maximum=batch),
            max_batches=max_batches,
            learning_rate=reader.read_number("learning_rate", 0.001, minimum=0),
            momentum=reader.read_number("momentum", 0.9, minimum=0, maximum=1),
            decay=reader.read_number("decay", 0.0001, minimum=0),
            adam=reader.read_flag("adam"),
            b1=reader.read_number("b1", 0.9, minimum=0, maximum=0.99999),
            b2=reader.read_number("b2", 0.999, minimum=0, maximum=0.99999),
            eps=reader.read_number("eps", 1e-6, minimum=0),
            burn_in=reader.read_integer("burn_in", 0),
            power=reader.read_number("power", 4, minimum=0),
            policy=reader.read_choice("policy", "constant", POLICIES),
            steps=reader.read_integers("steps"),
            scales=reader.read_numbers("scales"),
            step=reader.read_integer("step", 1, minimum=1),
            scale=reader.read_number("scale", 1, minimum=0, maximum=1),
            gamma=reader.read_number("gamma", 1, minimum=0, maximum=1),
            learning_rate_min=reader.read_number("learning_rate_min", 1e-5, minimum=0),
            sgdr_cycle=reader.read_integer("sgdr_cycle", max_batches, minimum=1),
            sgdr_mult=reader.read_integer("sgdr_mult", 2, minimum=1),
            ema_alpha=reader.read_number("ema_alpha", 0, minimum=0, maximum=1),
            loss=read_loss_name(reader),
            seed=reader.read_integer("seed", 0, maximum=2**32),
            frozen_statistics=reader.read_number("frozen_statistics", 0, minimum=0, maximum=1),
        )
        schedule._check_values(reader)
        return schedule

    def count_passes(self, process_count: int = 1) -> int:
        """Return the number of forward passes per step in each of `process_count` processes.

        `subdivisions` is divided among the processes, so that each pass stays large.
        """
        return min(
            math.ceil(self.subdivisions / process_count), max(self.batch // process_count, 1)
        )

    def get_max_pass_size(self, process_count: int = 1) -> int:
        """Return the maximum number of images in one forward pass."""
        return math.ceil(self.batch / process_count / self.count_passes(process_count))

    def _check_values(self, reader: SectionReader) -> None:
        if self.policy == "steps" and not 0 < len(self.steps) <= len(self.scales):
            message = f"policy=steps has {len(self.steps)} steps and {len(self.scales)} scales"
            raise reader.create_error(
                "steps", message, "set one value in scales for each value in steps"
            )
        if self.batch == 1:
            reader.add_warning(
                "batch", "batch=1 is for inference, and trains poorly", "set batch=16 or more"
            )
        if self.burn_in >= self.max_batches:
            message = (
                f"burn_in={self.burn_in} is at least max_batches, so the learning rate never peaks"
            )
            reader.add_warning("burn_in", message, f"set burn_in={self.max_batches // 10}")
        if self.policy == "steps" and min(self.steps) >= self.max_batches:
            hint = f"set steps={self.max_batches * 8 // 10},{self.max_batches * 9 // 10}"
            reader.add_warning(
                "steps", "all steps are >= max_batches, so the learning rate never decays", hint
            )


@dataclass(frozen=True)
class Augmentation:
    """The augmentation keys of [net], and the last head's, which are _HEAD_AUGMENTATION_KEYS."""

    hue: float
    saturation: float
    exposure: float
    flip: bool
    flip_vertical: bool  # this and the next are darknet_py extensions, for detectors
    quarter_turns: bool
    mosaic: bool
    mixup: bool
    cutmix: bool  # for classifiers only
    blur: int
    gaussian_noise: int
    resize_step: int
    jitter: float
    resize: float
    random: float  # the largest factor by which the input size changes
    max: int

    @classmethod
    def read(cls, net: SectionReader, head: SectionReader) -> Self:
        random = head.read_number("random", 0, minimum=0, maximum=4)
        factor = {0.0: 1.0, 1.0: 1.4}.get(random, random)  # 0 and 1 are off and on
        # `mixup` encodes the mixing mode as an integer. `mosaic` and `cutmix` override it.
        mosaic, cutmix = net.read_flag("mosaic"), net.read_flag("cutmix")
        mixing_mode = 0 if mosaic or cutmix else net.read_integer("mixup", 0, maximum=4)
        return cls(
            hue=net.read_number("hue", 0, minimum=0, maximum=1),
            saturation=net.read_number("saturation", 1, minimum=0.01),
            exposure=net.read_number("exposure", 1, minimum=0.01),
            flip=net.read_flag("flip", True),
            flip_vertical=net.read_flag("flip_vertical"),
            quarter_turns=net.read_flag("quarter_turns"),
            mosaic=mosaic or mixing_mode in (3, 4),
            mixup=mixing_mode == 1,
            cutmix=cutmix or mixing_mode in (2, 4),
            blur=net.read_integer("blur", 0, maximum=200),
            gaussian_noise=net.read_integer("gaussian_noise", 0, maximum=127),
            resize_step=net.read_integer("resize_step", 32, minimum=1),
            jitter=head.read_number("jitter", 0.2, minimum=0, maximum=0.49),
            resize=head.read_number("resize", 1, minimum=0.1, maximum=10),
            random=max(factor, 1 / factor),
            max=head.read_integer("max", 200, minimum=1),
        )


@dataclass(frozen=True)
class ClassifierSettings:
    """The crop and label smoothing keys of a classifier's [net]."""

    min_crop: int  # the shorter side is scaled to between min_crop and max_crop pixels
    max_crop: int
    angle: float
    aspect: float
    label_smooth_eps: float

    @classmethod
    def read(cls, net: SectionReader) -> Self:
        width = net.read_integer("width", 0)
        min_crop, max_crop = (
            net.read_integer(
                f"{bound}_crop", round(width * net.read_number(f"{bound}_ratio", ratio, 0.01)), 1
            )
            for bound, ratio in (("min", 1), ("max", 2))
        )
        if min_crop > max_crop:
            raise net.create_error(
                "min_crop", f"min_crop={min_crop} exceeds max_crop={max_crop}", "set both keys"
            )
        if max_crop < width:
            message = (
                f"with max_crop={max_crop}, no training image fills the input width of {width}"
            )
            net.add_warning("max_crop", message, "increase min_crop and max_crop")
        return cls(
            min_crop=min_crop,
            max_crop=max_crop,
            angle=net.read_number("angle", 0, minimum=0),
            aspect=net.read_number("aspect", 1, minimum=0.1, maximum=10),
            label_smooth_eps=net.read_number("label_smooth_eps", 0, minimum=0, maximum=1),
        )


@dataclass(frozen=True)
class LayerUpdate:
    """The keys of any layer that scale or stop its weight updates."""

    learning_rate: float  # a multiplier
    stopbackward: int  # 1 freezes this layer and all before it; N > 1 freezes them until step N

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys(*UNTRAINABLE["layer"])
        return cls(
            reader.read_number("learning_rate", 1, minimum=0),
            reader.read_integer("stopbackward", 0),
        )


# These keys change Darknet's training, so training rejects them. Detection is not affected.
UNTRAINABLE = {
    "net": (
        "adversarial_lr",
        "attention",
        "contrastive",
        "unsupervised",
        "track",
        "mosaic_bound",
        "weights_reject_freq",
        "equidistant_point",
        "badlabels_rejection_percentage",
        "num_sigmas_reject_badlabels",
    ),
    "layer": (
        "onlyforward",
        "dont_update",
        "burnin_update",
        "train_only_bn",
        "clip",
        "grad_centr",
        "assisted_excitation",
        "dropblock",
    ),
}

# Valid Darknet keys that do not affect results, or that are rejected when they would.
_IGNORED_KEYS = {
    "net": """center max_chart_loss use_cuda_graph loss_scale optimized_memory inputs time_steps
        workspace_size_limit_mb dynamic_minibatch try_fix_nan show_receptive_field max_epochs
        seen""",
    "head": "map truth_thresh iou_thresh_kind show_details",
    "region": "absolute sqrt log mask_scale",
    "maxpool": "pad out_channels",
    "dropout": "dropblock_size_rel dropblock_size_abs",
    "softmax": "noloss",
    "cost": "type scale ratio thresh noobj",
    "layer": "stream wait_stream",
}
_HEAD_AUGMENTATION_KEYS = {"jitter", "resize", "random", "max"}


def get_ignored_keys() -> list[str]:
    return f"{_IGNORED_KEYS['net']} {_IGNORED_KEYS['head']}".split()


def get_training_keys(section: str) -> set[str]:
    """Return the valid keys of the section type `section` that the graph does not read."""
    valid_keys = set(_IGNORED_KEYS.get(section, "").split())
    if section == "net":
        field_keys = (
            _get_field_names(Schedule, Augmentation, ClassifierSettings) - _HEAD_AUGMENTATION_KEYS
        )
        return valid_keys | field_keys | {"min_ratio", "max_ratio", *UNTRAINABLE["net"]}
    valid_keys |= _get_field_names(LayerUpdate)
    valid_keys |= {*UNTRAINABLE["layer"], *_IGNORED_KEYS["layer"].split()}
    if section in (head.section for head in HEAD_TYPES):
        valid_keys |= _get_field_names(LossSettings) - {"is_alexeyab"} | _HEAD_AUGMENTATION_KEYS
        valid_keys |= {*_IGNORED_KEYS["head"].split()}
    if section == Region.section:
        valid_keys |= _get_field_names(RegionSettings)
    return valid_keys


def _get_field_names(*settings_types: type) -> set[str]:
    return {field.name for settings_type in settings_types for field in fields(settings_type)}
