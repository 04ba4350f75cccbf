"""The training step, and the loop around it: validation, checkpoints and stopping."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from hashlib import sha256
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from darknet_py.base.atomic_write import write_files
from darknet_py.base.errors import DarknetError, handle_errors, log, log_as_warning
from darknet_py.base.files import MALFORMED_JSON_ERRORS, check_format_version, parse_record
from darknet_py.base.terminal import create_progress_bar, is_notebook
from darknet_py.datasets.holdout import Holdout
from darknet_py.datasets.split_manifest import describe_training, write_split_manifest
from darknet_py.engines.engine import NotFiniteError
from darknet_py.media.images import write_image
from darknet_py.models import torch_files
from darknet_py.models.model import Model
from darknet_py.models.names import Names, create_numeric_names, write_names
from darknet_py.models.run_directory import FORMAT, Run
from darknet_py.models.state_dict import from_state_dict
from darknet_py.models.torch_loader import load_torch_file
from darknet_py.models.training_metadata import TrainingMetadata
from darknet_py.network.training_config import TrainingPlan
from darknet_py.network.weights import Header, Weights
from darknet_py.nn.darknet import Darknet
from darknet_py.nn.torch_devices import DTYPES, convert_to_input, seed_generators
from darknet_py.training.augment import Batch
from darknet_py.training.callbacks import Callbacks, Step, StopTraining, defer_signals
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.history import History, TrainingResult
from darknet_py.training.memory import choose_training_precision, reserve_memory
from darknet_py.training.optim import (
    ExponentialMovingAverage,
    compute_learning_rate,
    create_optimizer,
    load_optimizer_state,
)
from darknet_py.training.run_files import (
    find_latest_version,
    finish_run_files,
    publish_pending_files,
    save_run_file,
)
from darknet_py.training.tasks import ClassificationTask, DetectionTask, Task

STEPS_PER_ROW = 10  # of metrics.csv; reading the loss for a row waits for the GPU
MAX_VALIDATION_PERIOD = 1000  # steps
MAX_UNSAVED_SECONDS = 300
MAX_LOSS_GROWTH = 10  # over its lowest value, in a run that is not diverging


class Checkpoint(TypedDict):
    """The fields of checkpoint.pt. It has no random state, which follows from the seed and step."""

    checkpoint_format: int
    step: int
    network: dict[str, Any]
    optimiser: dict[str, Any]
    scaler: dict[str, Any]
    average: Any
    rows: list[Any]
    first_comparable_row: NotRequired[int]
    predictions: NotRequired[str]


class Trainer:
    """One process's network, optimizer and step count. It writes nothing until `create_run`."""

    def __init__(
        self,
        plan: TrainingPlan,
        names: Names | None,
        holdout: Holdout,
        group: ProcessGroup,
        precision: str,
        callbacks: Callbacks | None = None,
        create_task: Callable[..., Task] | None = None,
    ) -> None:
        self.plan, self.schedule, self.group, self.device = plan, plan.schedule, group, group.device
        self.callbacks, self.step, self._is_stop_requested = callbacks or Callbacks(), 0, False
        self.precision = choose_training_precision(precision, plan, self.device)
        seed_generators(self.device, self.schedule.seed)
        self.network = Darknet(Model(plan.graph, names)).move_to_device(self.device)
        create_task = create_task or (ClassificationTask if plan.graph.softmax else DetectionTask)
        self.task = create_task(self.network, plan, holdout, group, self.callbacks)
        self.history = History(self.task.metric_names, [], holdout.is_valid_trained_on)
        # A frozen layer keeps its batch norm statistics too.
        frozen_count = plan.count_frozen_layers(self.schedule.max_batches)
        self.network.module_list[:frozen_count].requires_grad_(False).eval()
        self.optimizer = create_optimizer(self.network, plan)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.ema = ExponentialMovingAverage(self.network, self.schedule)
        self._model = group.wrap_network(self.network, self.callbacks.loss is not None)

    # The step

    def train_step(self, batches: list[Batch]) -> Tensor:
        """Update the weights from one batch for each subdivision.

        Return this rank's part of the loss terms, divided by the cfg's `batch`.
        """
        self.step += 1
        schedule = self.schedule
        seed_generators(self.device, hash((schedule.seed, self.step, self.group.rank)))  # dropout
        if self.step > (1 - schedule.frozen_statistics) * schedule.max_batches:
            # A small batch's statistics are noisy, so the run ends with those that inference uses.
            for block in self.network.get_conv_blocks().values():
                block.eval()
        # Processes exchange gradients only in the last backward pass.
        with (
            self._model.no_sync()
            if isinstance(self._model, DistributedDataParallel)
            else nullcontext()
        ):
            terms = [self._run_backward_pass(batch) for batch in batches[:-1]]
        terms.append(self._run_backward_pass(batches[-1]))

        self.network.module_list[: self.plan.count_frozen_layers(self.step)].zero_grad()
        if gradients := [
            parameter.grad for parameter in self.network.parameters() if parameter.grad is not None
        ]:
            # The loss is a sum over images, and DistributedDataParallel averages over processes.
            torch._foreach_mul_(gradients, self.group.world_size / schedule.batch)
            for group in self.optimizer.param_groups:
                group["lr"] = compute_learning_rate(schedule, self.step) * group["factor"]
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        self.ema.update_average(self.step)
        return torch.stack(terms).sum(0) / schedule.batch

    def _run_backward_pass(self, batch: Batch) -> Tensor:
        dtype = DTYPES[self.precision]
        images = convert_to_input(torch.from_numpy(batch.images), self.device, dtype)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            maps = self._model(images)
        terms = self.task.compute_loss(maps, batch, (self.step - 1) * self.schedule.batch)
        self.scaler.scale(terms.sum()).backward()
        return terms.detach()

    # The loop

    def iterate_steps(self) -> Iterator[Tensor]:
        """Run each remaining step, and yield its loss terms."""
        for batches in self.task.loader.iterate_batches(self.step + 1):
            yield self.train_step(batches)

    def fit(self, run: Run, should_validate_start: bool = False) -> TrainingResult:
        """Train from the checkpoint of `run`. After a signal, save and raise KeyboardInterrupt.

        With `should_validate_start`, the initial weights are a candidate for best.weights.
        """
        is_cfg_changed = self._load_checkpoint(run)
        self.group.run_on_rank_zero(lambda: self._report_run_start(run))
        if should_validate_start or is_cfg_changed:
            self.group.run_on_rank_zero(lambda: self._validate_start(run))
        self.history = self.group.run_on_rank_zero(lambda: self.history)
        rows, recent_terms, first_step = self.history.rows, [], self.step
        save_time = time.monotonic()
        start_time = save_time - (rows[-1]["seconds"] if rows else 0)
        hint = f"double subdivisions or lower the size in {run.cfg}, and continue with --resume"
        with (
            reserve_memory(self.plan, self.precision, self.group, hint),
            self._create_progress_bar() as bar,
            defer_signals() as signals,
        ):
            if rows and self._is_validation_due() and not self.history.is_validated(rows[-1]):
                # A signal postponed this validation.
                self.group.run_on_rank_zero(lambda: self._save_run(run, should_validate=True))
            # Every rank joins the reduction for `on_step`, even if only rank zero has the callback.
            has_step_callback, is_stopping = self.group.reduce_any(
                bool(self.callbacks.on_step), self._is_stop_requested
            )
            for terms in () if is_stopping else self.iterate_steps():
                recent_terms.append(terms)
                bar.update()
                self._log_time_estimate(self.step - first_step)
                if has_step_callback:
                    self._invoke_callback(
                        self.callbacks.on_step, self._create_step(self._reduce_terms(terms))
                    )
                # At every step, because torchrun kills its workers 30 seconds after Ctrl-C.
                is_interrupted, is_stopping, is_overdue = self.group.reduce_any(
                    bool(signals),
                    self._is_stop_requested,
                    time.monotonic() - save_time > MAX_UNSAVED_SECONDS,
                )
                should_validate = (self._is_validation_due() or is_stopping) and not is_interrupted
                should_save = (
                    should_validate
                    or is_interrupted
                    or any(self.step % period == 0 for period in self.callbacks.save_every)
                )
                if not should_save and self.step % STEPS_PER_ROW:
                    continue
                step = self._create_step(self._reduce_terms(torch.stack(recent_terms).mean(0)))
                if not math.isfinite(step.loss):
                    raise self._handle_divergence(run)
                self.history.add_row(step, time.monotonic() - start_time)
                recent_terms.clear()
                if should_save or is_overdue:
                    bar.clear()
                    self.group.run_on_rank_zero(partial(self._save_run, run, should_validate))
                    save_time = time.monotonic()
                bar.set_postfix_str(
                    f"loss {step.loss:.2f}; {self.history.format_metrics()}", refresh=False
                )
                if is_interrupted:
                    log.info("saved at step %d; continue with --resume", self.step)
                    raise KeyboardInterrupt
                if should_validate and self.group.reduce_any(self._is_stop_requested)[0]:
                    break
        self.group.run_on_rank_zero(lambda: finish_run_files(run))
        if self.group.rank == 0 and self.step == self.schedule.max_batches:
            run.stable_checkpoint.unlink(missing_ok=True)
        if (best_row := self.history.find_best_row()) and best_row["step"] == 0 < self.step:
            log.warning(
                "training did not improve the model, so best.weights has the initial weights"
            )
        return self.group.run_on_rank_zero(lambda: self.history.create_result(run.directory))

    def get_validation_period(self, step_count: int) -> int:
        """Return the steps between validations in a run of `step_count` steps."""
        train_count, valid_count = self.task.train_count, self.task.valid_count
        if epochs := self.callbacks.validate_every:
            return math.ceil(epochs * train_count / self.schedule.batch)
        period = min(step_count / self.task.validation_count, MAX_VALIDATION_PERIOD)
        min_period = min(train_count, 10 * valid_count) / self.schedule.batch  # about an epoch
        return math.ceil(max(period, min_period) / STEPS_PER_ROW) * STEPS_PER_ROW

    def _is_validation_due(self) -> bool:
        last_step = self.schedule.max_batches
        return self.step % self.get_validation_period(last_step) == 0 or self.step == last_step

    def _invoke_callback(self, callback: Callable[..., object] | None, *arguments: object) -> None:
        try:
            if callback and self.group.rank == 0:
                callback(*arguments)
        except StopTraining:
            self._is_stop_requested = True

    def _reduce_terms(self, terms: Tensor) -> dict[str, float]:
        return dict(zip(self.task.term_names, self.group.reduce_sum(terms), strict=True))

    def _create_step(self, terms: dict[str, float]) -> Step:
        image_count = self.step * self.schedule.batch
        return Step(
            number=self.step,
            remaining=self.schedule.max_batches - self.step,
            epoch=image_count / self.task.train_count,
            images=image_count,
            loss=sum(terms.values()),
            learning_rate=compute_learning_rate(self.schedule, self.step),
            terms=terms,
        )

    # Checkpoints and validation

    def get_weights(self) -> Weights:
        """Return a copy of the weights for inference: their EMA, once that has started."""
        header = Header(seen=self.step * self.schedule.batch)
        return from_state_dict(self.ema.state_dict(), self.plan.graph, header).copy()

    def create_run(
        self,
        run: Run,
        pretrained: Model | None,
        keep_seen: bool,
        record: dict[str, Any],
        parent: TrainingMetadata,
    ) -> None:
        """Initialize the network from `pretrained`, and write `run` with a first checkpoint."""
        if pretrained:
            self.network.load_pretrained(pretrained)
        else:
            log.info("starting from random weights")
        self.step = self.network.header.seen // self.schedule.batch if keep_seen else 0
        if self.step >= self.schedule.max_batches:
            log.info("the weights have reached max_batches, so the step count restarts at 0")
            self.step = 0
        holdout = self.task.holdout
        with run.create_atomically() as new_run:
            self.plan.graph.config.save(new_run.cfg)
            torch_files.save_torch_file(self.state_dict(), new_run.checkpoint)
            if names := self.network.names or holdout.train.names:
                write_names(new_run.names, names)
            write_split_manifest(holdout.train.samples, holdout.valid.samples, new_run)
            self.save_metadata(new_run, parent)
            new_run.write_record(**record)

    def save_metadata(self, run: Run, parent: TrainingMetadata) -> None:
        """Write the run's training metadata, which includes the image hashes of `parent`."""
        samples = self.task.holdout.train.samples
        describe_training(samples, self.plan.graph, parent).save(run.training_metadata)

    def state_dict(self) -> dict[str, Any]:
        """Return the fields of a `Checkpoint`."""
        return {
            "checkpoint_format": FORMAT,
            "step": self.step,
            "network": self.network.state_dict(),
            "optimiser": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "average": self.ema.tensors,
            "rows": self.history.rows,
            "first_comparable_row": self.history.first_comparable_index,
            "predictions": self._describe_predictions(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.history.rows[:] = state["step"], state["rows"]
        self.history.first_comparable_index = state.get("first_comparable_row", 0)
        self.network.load_state_dict(state["network"])
        load_optimizer_state(self.optimizer, state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.ema.restore_average(state["average"], self.step, self.device)

    def _save_checkpoint(self, run: Run) -> None:
        save_run_file(run.checkpoint, partial(torch_files.save_torch_file, self.state_dict()))

    def _describe_predictions(self) -> str:
        """Return a hash of the settings that change the predictions of the same weights."""
        graph = self.plan.graph
        return sha256(repr((graph.input, graph.letter_box, graph.layers)).encode()).hexdigest()

    def _validate_start(self, run: Run) -> None:
        """Validate and save the current weights. Earlier rows no longer compete with them."""
        rows = self.history.rows
        self.history.first_comparable_index = len(rows)
        self.history.add_row(self._create_step({}), rows[-1]["seconds"] if rows else 0)
        self._run_validation(run, self.get_weights())
        self._save_checkpoint(run)

    def _load_checkpoint(self, run: Run) -> bool:
        """Load the checkpoint, and return whether its metrics predate an edit of the cfg."""
        state = self.group.run_on_rank_zero(
            lambda: load_torch_file(find_latest_version(run.checkpoint))
        )
        check_format_version(run.checkpoint, state.get("checkpoint_format"), FORMAT)
        parse_record(state, Checkpoint, run.checkpoint)
        self.history.parse_rows(state["rows"], run.checkpoint)
        try:
            self.load_state_dict(state)
        except (RuntimeError, *MALFORMED_JSON_ERRORS) as error:
            hint = "undo the edit of the cfg, or start a new run with --weights"
            raise DarknetError(
                run.checkpoint, f"the checkpoint does not match {run.cfg}", hint
            ) from error
        self._saved_row_count = len(self.history.rows)
        is_changed = state.get("predictions") not in (None, self._describe_predictions())
        return is_changed and self.history.find_best_row() is not None

    def _save_run(self, run: Run, should_validate: bool) -> None:
        weights = self.get_weights()
        publish_pending_files(run)
        try:
            weights.check_values(run.directory)
        except DarknetError as error:
            raise self._handle_divergence(run) from error
        self._keep_stable_checkpoint(run)
        if should_validate:
            if self.group.world_size > 1:  # validation may outlast torchrun's 30 seconds
                self._save_checkpoint(run)
            self._run_validation(run, weights)
        save_run_file(run.last, weights.save)
        self.history.save_metrics(run)
        self._invoke_callback(self.callbacks.on_save, run, self.step)
        # The checkpoint is last, so that a resumed run repeats whatever had not been written.
        self._save_checkpoint(run)

    def _keep_stable_checkpoint(self, run: Run) -> None:
        """Keep a copy of the checkpoint that is about to be replaced, if the loss has stayed low.

        Weights and momentum can be far out of range for many steps before the loss is infinite.
        """
        losses = [sum(self.history.get_terms(row).values()) for row in self.history.rows]
        earlier_losses = list(filter(None, losses[: self._saved_row_count]))
        limit = MAX_LOSS_GROWTH * min(earlier_losses, default=math.inf)
        if max(losses[self._saved_row_count :], default=math.inf) <= limit:
            with handle_errors(log_as_warning):  # the earlier copy is stable too
                copy_checkpoint = find_latest_version(run.checkpoint).copy
                write_files({run.stable_checkpoint: copy_checkpoint}, durable=False)
        self._saved_row_count = len(losses)

    def _run_validation(self, run: Run, weights: Weights) -> None:
        try:
            metrics = self.task.validate_weights(weights)
        except NotFiniteError as error:
            raise self._handle_divergence(run) from error
        row = self.history.rows[-1]
        step = self._create_step(self.history.get_terms(row))
        row.update(metrics)
        if is_best := self.history.find_best_row() is row:
            save_run_file(run.best, weights.save)
        terms = ", ".join(f"{name} {value:.2f}" for name, value in step.terms.items())
        log.info(
            "step %d/%d, epoch %.1f: %s; %s%s",
            self.step,
            self.schedule.max_batches,
            step.epoch,
            f"loss {terms}" if terms else "before training",
            self.history.format_metrics(),
            " (best)" if is_best else "",
        )
        if terms:
            self._invoke_callback(self.callbacks.on_validation, step, metrics)

    # Messages

    def _handle_divergence(self, run: Run) -> DarknetError:
        """Restore the last stable checkpoint, and return the error to raise."""
        if self.group.rank == 0 and run.stable_checkpoint.exists():
            save_run_file(
                run.checkpoint, lambda path: write_files({path: run.stable_checkpoint.copy})
            )
        return DarknetError(
            run.directory,
            f"the loss is not finite at step {self.step}; the last valid files are kept",
            f"lower learning_rate or raise burn_in in {run.cfg}, and continue with --resume",
        )

    def _report_run_start(self, run: Run) -> None:
        task, frozen_count = self.task, self.plan.count_frozen_layers(self.schedule.max_batches)
        sheet = task.loader.draw_sample_sheet(
            self.network.names or create_numeric_names(self.plan.graph.classes)
        )
        with handle_errors(log_as_warning):  # on Windows, a viewer may lock the previous file
            write_image(run.sample_sheet, sheet)
        log.info(
            "training in %s on %d images, %s; batch %d on %s in %s%s%s",
            run.directory,
            task.train_count,
            f"evaluating on {task.valid_count} of the same"
            if task.holdout.is_valid_trained_on
            else f"validating on {task.valid_count}",
            self.schedule.batch,
            self.device,
            self.precision,
            f"; stopbackward freezes the first {frozen_count} layers" if frozen_count else "",
            f"; from step {self.step}" if self.step else "",
        )

    def _log_time_estimate(self, completed_count: int) -> None:
        if completed_count == 1:  # the first step is slow, so it is not timed
            self._first_step_end = time.monotonic()
        elif completed_count == 3:
            remaining_count = self.schedule.max_batches - self.step
            seconds = round((time.monotonic() - self._first_step_end) / 2 * remaining_count)
            log.info(
                "the %d steps should take about %s, plus validation",
                remaining_count + 3,
                timedelta(seconds=seconds),
            )

    def _create_progress_bar(self) -> Any:
        options: dict[str, Any] = {"initial": self.step, "total": self.schedule.max_batches}
        if is_notebook():  # a notebook hides the log by default, so keep the bar and its metrics
            options |= {"leave": True, "delay": 0}
        if self.group.rank or self.callbacks.on_step:
            options["disable"] = True
        return create_progress_bar(desc="training", unit="step", **options)
