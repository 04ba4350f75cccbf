"""The stages of a `shrink` run. Each prunes a model, trains it and measures it."""

import json
import logging
import statistics
import timeit
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from darknet_py.base.atomic_write import remove_path, write_files, write_text
from darknet_py.base.errors import log, suppress_logging
from darknet_py.base.files import parse_record, read_json
from darknet_py.base.terminal import create_progress_bar
from darknet_py.compression.channel_pruning import keep_model_classes
from darknet_py.compression.distillation import DistillationTask, Teacher, apply_distillation_recipe
from darknet_py.compression.importance import ChannelGates, Pruner
from darknet_py.compression.search import Outcome, Stage, plan_next_stage, select_best_stage
from darknet_py.datasets.holdout import Holdout
from darknet_py.evaluation.evaluator import evaluate_split
from darknet_py.inference.detector import Detector
from darknet_py.media.directories import is_run_directory
from darknet_py.media.images import read_image
from darknet_py.models.model import Model, open_model
from darknet_py.models.run_directory import Run
from darknet_py.models.training_metadata import TrainingMetadata
from darknet_py.network.config import Config
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.training_config import read_plan
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.history import History, Row
from darknet_py.training.left_right import find_left_right_name
from darknet_py.training.memory import fit_into_memory, reserve_memory
from darknet_py.training.recipe import get_box_limit_keys
from darknet_py.training.trainer import Trainer

PRUNING_ROUNDS = 10  # per stage, so that the remaining channels can adapt between them
PRUNING_STEP_FRACTION = 0.25  # of a stage's steps
TIMING_ROUNDS, CALLS_PER_ROUND, MAX_TIMING_SECONDS = 10, 5, 5


@dataclass(frozen=True)
class Goal:
    """The arguments of `shrink` that are stored in the run's record."""

    classes: list[int]
    speedup: float | None
    steps: int  # per stage
    seed: int


@dataclass(frozen=True)
class ModelMetrics:
    milliseconds: float  # per image, from an array to detections, on this machine
    file_bytes: int
    bflops: float
    ap50: float
    ap: float


class StageRunner:
    """In the run's `stages` directory, N.cfg and N.weights are a stage's model, N.json its outcome.

    While a stage is being trained, N is an ordinary run directory.
    """

    def __init__(
        self,
        run: Run,
        original: Model,
        goal: Goal,
        holdout: Holdout,
        has_labels: bool,
        group: ProcessGroup,
        precision: str,
    ) -> None:
        self.run, self.original, self.goal, self.holdout = run, original, goal, holdout
        self.group, self.precision, self.device = group, precision, str(group.device)
        self.teacher = Teacher(Detector(original, device=self.device), goal.classes, has_labels)
        self._cpu_original = (
            self.teacher.detector if self.device == "cpu" else Detector(original, device="cpu")
        )
        self.baseline = self._evaluate_model(replace(original, names=original.labels))
        self.outcomes: list[Outcome] = []
        self.history = History(DistillationTask.metric_names, [])

    def run_stages(self) -> tuple[ModelMetrics, ModelMetrics]:
        """Run the remaining stages, and measure the original and the result."""
        log.info("the original scores AP50 %.3f, AP %.3f", *self.baseline)
        while self._get_path(".json").exists():
            self._load_outcome()
        if not self.outcomes:
            self._finish_stage(
                Stage(0, 1), keep_model_classes(self.original, self.goal.classes), []
            )
        result = self._publish_best_model()
        while stage := plan_next_stage(self.outcomes, self.goal.speedup):
            self._finish_stage(stage, *self._train_stage(stage))
            result = self._publish_best_model()
        self._warn_if_goal_missed()
        before, after = (
            ModelMetrics(milliseconds, model.graph.weights_bytes, model.graph.bflops, *metrics)
            for model, milliseconds, metrics in zip(
                (self.original, result),
                self._time_inference(result),
                (self.baseline, self._evaluate_model(result)),
                strict=True,
            )
        )
        return before, after

    def _train_stage(self, stage: Stage) -> tuple[Model, list[Row]]:
        stage_run = Run(self._get_path())
        pruning_steps = (
            max(round(PRUNING_STEP_FRACTION * self.goal.steps / PRUNING_ROUNDS), 1) * PRUNING_ROUNDS
        )
        step_count = (
            max(self.goal.steps - pruning_steps, 1) if stage.share < 1 else 2 * self.goal.steps
        )
        if is_run_directory(stage_run.directory):
            graph = build_graph(Config.read(self._get_path(".cfg")))
            trainer = self._create_trainer(graph, step_count)
        else:
            model = self._load_model(stage.start)
            model = (
                self._prune_model(model, stage.share, pruning_steps) if stage.share < 1 else model
            )
            graph, trainer = model.graph, self._create_trainer(model.graph, step_count)
            graph.config.save(self._get_path(".cfg"))
            with suppress_logging():
                trainer.create_run(
                    stage_run, model, keep_seen=False, record={}, parent=TrainingMetadata()
                )
        with suppress_logging(logging.WARNING):  # `_finish_stage` logs one summary instead
            trainer.fit(stage_run)
        return Model(graph, self.holdout.train.names, trainer.get_weights()), trainer.history.rows

    def _prune_model(self, model: Model, fraction: float, step_count: int) -> Model:
        """Train at a constant rate, zeroing more channels each round until `fraction` remains."""
        trainer = self._create_trainer(
            model.graph, step_count, policy="constant", frozen_statistics=0
        )
        trainer.network.set_weights(model.read_weights())
        gates = ChannelGates(trainer.network, Pruner(model.graph))
        # In fp16, the fused optimizer gets scaled gradients, and the factor as `grad_scale`.
        trainer.optimizer.register_step_pre_hook(
            lambda optimizer, *_: gates.accumulate_importance(
                getattr(optimizer, "grad_scale", None)
            )
        )
        with reserve_memory(trainer.plan, trainer.precision, self.group, "lower --size"):
            for _ in create_progress_bar(
                trainer.iterate_steps(), total=step_count, unit="step", desc="pruning"
            ):
                if trainer.step % (step_count // PRUNING_ROUNDS) == 0:
                    gates.drop_channels(fraction ** (trainer.step / step_count))
                gates.zero_dropped_channels()
        graph, weights = gates.pruner.build_pruned_model(trainer.get_weights())
        return Model(graph, model.names, weights)

    def _create_trainer(self, graph: Graph, step_count: int, **overrides: object) -> Trainer:
        names = self.holdout.train.names
        overrides |= {"max_batches": step_count, "seed": self.goal.seed}
        overrides |= get_box_limit_keys(graph, self.holdout.train.samples)
        overrides |= {"flip": 0} if find_left_right_name(names or ()) else {}
        plan = fit_into_memory(
            read_plan(build_graph(apply_distillation_recipe(graph, overrides)), []),
            self.precision,
            self.group,
        )
        create_task = partial(DistillationTask, self.teacher)
        return Trainer(
            plan, names, self.holdout, self.group, self.precision, create_task=create_task
        )

    def _finish_stage(self, stage: Stage, model: Model, rows: list[Row]) -> None:
        metrics = self._evaluate_model(model)
        original_time, model_time = self._time_inference(model)
        ap_loss = max(old - new for old, new in zip(self.baseline, metrics, strict=True))
        outcome = Outcome(
            stage, ap_loss, original_time / model_time, Pruner(model.graph).is_smallest()
        )
        save_model(model, self._get_path(".cfg"), self._get_path(".weights"))
        write_text(self._get_path(".json"), json.dumps({**asdict(outcome), "rows": rows}))
        remove_path(self._get_path())
        if self.outcomes:
            message = "stage %d: %.2f BFLOPs, %.1f MB, %.1fx as fast; AP50 %.3f, AP %.3f"
            megabytes = model.graph.weights_bytes / 1e6
            log.info(
                message,
                len(self.outcomes),
                model.graph.bflops,
                megabytes,
                outcome.speedup,
                *metrics,
            )
        self._load_outcome()

    def _load_outcome(self) -> None:
        path = self._get_path(".json")
        self.outcomes.append(parse_record(record := read_json(path), Outcome, path))
        rows = self.history.parse_rows(record.get("rows"), path)
        previous_row = self.history.rows[-1] if self.history.rows else {}
        self.history.rows.extend(  # a stage's counters start at 0
            row | {key: row[key] + previous_row.get(key, 0) for key in ("step", "epoch", "seconds")}
            for row in rows
        )

    def _publish_best_model(self) -> Model:
        """Save the best model so far in the run directory, and return it."""
        index = select_best_stage(self.outcomes, self.goal.speedup)
        model, record = self._load_model(index), self.run.read_record()
        record.pop("publishing_stage", None)
        # If the process is killed between two files, the run is opened from the stage's files.
        self.run.write_record(**record, publishing_stage=index)
        save_model(model, self.run.cfg, self.run.best, self.run.last)
        self.run.write_record(**record)
        if self.history.rows:
            self.history.save_metrics(self.run)
        return model

    def _warn_if_goal_missed(self) -> None:
        speedup = self.goal.speedup
        best = self.outcomes[index := select_best_stage(self.outcomes, speedup)]
        if best.is_smallest and (best.speedup < speedup if speedup else not index):
            log.warning(
                "the layers have too few channels to prune further\n"
                "hint: a smaller --size is faster"
            )
        elif not speedup and not index:
            hint = "pass more images or --steps, keep fewer --classes, or set --speedup"
            log.warning(
                "nothing could be pruned without losing more than 1 AP point\nhint: %s", hint
            )

    def _evaluate_model(self, model: Model) -> tuple[float, float]:
        """Return AP50 and AP on the validation images."""
        detector = Detector(model, device=self.device, precision="fp32")
        metrics = evaluate_split(detector, self.holdout.valid).metrics
        return metrics["ap50"], metrics["ap"]

    def _time_inference(self, model: Model) -> list[float]:
        """Return the median milliseconds per image of the original and of `model`, interleaved.

        They run on the CPU: a GPU's time for one image is mostly that of launching its kernels.
        """
        image = read_image(self.holdout.valid.samples[0].image)
        times: dict[Detector, list[float]] = {
            self._cpu_original: [],
            Detector(model, device="cpu"): [],
        }
        for _ in range(TIMING_ROUNDS):
            for detector, seconds in times.items():
                # The first call refills the CPU's caches.
                seconds += timeit.repeat(
                    partial(detector, image), repeat=CALLS_PER_ROUND + 1, number=1
                )[1:]
            if sum(map(sum, times.values())) > MAX_TIMING_SECONDS:
                break
        return [1000 * statistics.median(seconds) for seconds in times.values()]

    def _load_model(self, index: int) -> Model:
        with suppress_logging():  # the cfg's warnings were logged for the original
            return open_model(
                self.run.stages / f"{index}.cfg", names=self.holdout.train.names
            ).load_into_memory()

    def _get_path(self, suffix: str = "") -> Path:
        """Return a path of the current stage: the first one without an outcome."""
        return self.run.stages / f"{len(self.outcomes)}{suffix}"


def save_model(model: Model, cfg_path: Path, *weights_paths: Path) -> None:
    writers = dict.fromkeys(weights_paths, model.read_weights().save)
    write_files({cfg_path: model.graph.config.save} | writers)
