"""All training settings of a cfg, read and validated before training starts."""

from dataclasses import dataclass

from darknet_py.base.errors import DarknetError, Problem, report_problems
from darknet_py.network.config import Config
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.heads import Yolo
from darknet_py.network.loss_settings import LossSettings, read_loss_settings
from darknet_py.network.section_reader import SectionReader
from darknet_py.network.settings import (
    ALIGNED,
    Augmentation,
    ClassifierSettings,
    LayerUpdate,
    Schedule,
    get_ignored_keys,
    read_loss_name,
)

_POLICY_KEYS = {
    "steps": ("steps", "scales"),
    "step": ("step", "scale"),
    "exp": ("gamma",),
    "poly": ("power",),
    "sigmoid": ("gamma", "step"),
    "random": ("power",),
    "sgdr": ("sgdr_cycle", "sgdr_mult", "learning_rate_min"),
}
_NO_EFFECT_HINTS = {
    "angle": "quarter_turns=1 rotates the images by multiples of 90 degrees",
    "aspect": "a head's jitter changes the aspect ratio",
    "label_smooth_eps": "set it in each head",
}


@dataclass(frozen=True)
class TrainingPlan:
    graph: Graph
    schedule: Schedule
    augmentation: Augmentation
    updates: list[LayerUpdate]  # one per layer

    def count_frozen_layers(self, step: int) -> int:
        """Return the number of leading layers that are frozen at `step`, which counts from 1."""
        stop_steps = [update.stopbackward for update in self.updates]
        return max(
            (
                index + 1
                for index, stop_step in enumerate(stop_steps)
                if stop_step == 1 or stop_step > step
            ),
            default=0,
        )


def require_trainable(graph: Graph) -> None:
    if softmax := graph.softmax:
        graph.get_section_reader(softmax.index).reject_keys("groups", neutral="1")
    elif not graph.heads:
        message = "the cfg has no detection head and no final [softmax], so it has no loss"
        raise DarknetError(graph.config.source, message)
    loss_name = read_loss_name(graph.get_section_reader())
    if loss_name != "darknet" and {type(head) for head in graph.heads.values()} != {Yolo}:
        raise graph.get_section_reader().create_error(
            "loss", f"loss={loss_name} supports only [yolo] heads", "remove the loss setting"
        )
    for index, head in graph.heads.items():
        if any(min(anchor) <= 0 for anchor in head.masked_anchors):
            raise graph.get_section_reader(index).create_error(
                "anchors", "an anchor has a width or height of 0"
            )


def read_plan(graph: Graph, problems: list[Problem]) -> TrainingPlan:
    require_trainable(graph)
    net = graph.get_section_reader(problems=problems)
    # Read these settings only to validate them, before training and for `check`.
    for index, head in graph.heads.items():
        settings = read_loss_settings(graph.get_section_reader(index, problems), head)
        is_aligned = read_loss_name(net) == ALIGNED and index in graph.trainable_heads
        if is_aligned and isinstance(settings, LossSettings):
            _warn_ignored_keys(graph.get_section_reader(index, problems), settings)
    if graph.softmax:
        ClassifierSettings.read(net)
    plan = TrainingPlan(
        graph,
        Schedule.read(net),
        Augmentation.read(net, graph.get_section_reader(graph.outputs[-1].index, problems)),
        [LayerUpdate.read(graph.get_section_reader(node.index, problems)) for node in graph.nodes],
    )
    if plan.augmentation.cutmix and graph.heads:
        net.add_warning("cutmix", "cutmix is for classifiers, and is ignored as in Darknet")
    for key, neutral_value in _get_other_task_keys(graph).items():
        if key in net and net.read_number(key, 0) != neutral_value:
            task = "detector" if graph.heads else "classifier"
            net.add_warning(key, f"{key} has no effect on a {task}", _NO_EFFECT_HINTS.get(key, ""))
    frozen_count = plan.count_frozen_layers(plan.schedule.max_batches)
    if not any(node.arrays for node in graph.nodes[frozen_count:]):
        raise graph.get_section_reader(frozen_count - 1).create_error(
            "stopbackward", "every layer is frozen", "freeze fewer layers"
        )
    return plan


def _get_other_task_keys(graph: Graph) -> dict[str, float]:
    """Return the keys of [net] that only the other task reads, with their neutral values."""
    if graph.heads:
        return {"angle": 0, "aspect": 1, "label_smooth_eps": 0}
    return {"flip_vertical": 0, "quarter_turns": 0}


def find_unused_keys(plan: TrainingPlan) -> dict[str, str]:
    """Return the keys that the other settings of `plan` make ineffective, each with the reason."""
    schedule = plan.schedule
    keys = {key: f"policy={schedule.policy}" for keys in _POLICY_KEYS.values() for key in keys}
    for key in (*_POLICY_KEYS.get(schedule.policy, ()), *(["power"] if schedule.burn_in else ())):
        keys.pop(key, None)
    if schedule.adam:
        keys["momentum"] = "adam=1, which has B1 instead"
    else:
        keys |= dict.fromkeys(("b1", "b2", "eps"), "adam=0")
    if plan.graph.heads:
        keys |= dict.fromkeys(("min_crop", "max_crop", "min_ratio", "max_ratio"), "a detector")
    return keys | dict.fromkeys(get_ignored_keys(), "darknet_py")


def _warn_ignored_keys(reader: SectionReader, settings: LossSettings) -> None:
    if ignored_keys := [key for key in settings.get_non_default_keys() if key in reader]:
        message = f"the aligned loss ignores {', '.join(ignored_keys)}"
        reader.add_warning(ignored_keys[0], message, "these keys apply with loss=darknet")


def read_checked_plan(config: Config) -> TrainingPlan:
    """Read the plan of `config`. Log its warnings, and raise DarknetError for its first error."""
    graph = build_graph(config)
    problems = list(graph.problems)
    plan = read_plan(graph, problems)
    report_problems(problems)
    return plan
