"""`detector train` and `classifier train`: a run whose outputs are copied to Darknet's paths."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from darknet_py.base.atomic_write import create_unique_directory, write_atomically
from darknet_py.base.errors import handle_errors, log, log_as_warning, suppress_logging
from darknet_py.base.overwrite_policy import is_replaceable
from darknet_py.compat.arguments import (
    get_device,
    get_label_format,
    read_data_directory,
    read_data_integer,
    read_data_names,
)
from darknet_py.compat.evaluation_commands import print_map_report
from darknet_py.inference.detector import Detector
from darknet_py.models.run_directory import Run
from darknet_py.training.run_files import find_latest_version

if TYPE_CHECKING:
    from darknet_py.training.callbacks import Step

# Passes the run directory that the parent process created to torchrun's workers.
RUN_DIRECTORY_VARIABLE = "DARKNET_PY_RUN"


def run_train(args: Namespace) -> int:
    backup_directory = read_data_directory(args.data, "backup")
    if RUN_DIRECTORY_VARIABLE in os.environ:
        return _train_in_run_directory(
            Run(Path(os.environ[RUN_DIRECTORY_VARIABLE])), backup_directory, args
        )
    run = Run(create_unique_directory(backup_directory / f"{Path(args.cfg).stem}_run"))
    if args.mjpeg_port:
        log.info("-mjpeg_port opens no port; the chart is chart.png, which is updated at each save")
    if args.show_imgs:
        log.info("the first training images are saved as %s", run.sample_sheet)
    try:
        if len(args.gpus or ()) > 1:
            return _start_torchrun(args, run)
        return _train_in_run_directory(run, backup_directory, args)
    finally:
        with suppress(OSError):  # the directory is empty only if the run never started
            run.directory.rmdir()


def _train_in_run_directory(run: Run, backup_directory: Path, args: Namespace) -> int:
    from darknet_py.training.train import train as train_model

    save_periods = (
        read_data_integer(args.data, "saveweights", 1000),
        read_data_integer(args.data, "savelast", 100),
    )
    names = read_data_names(args.data) if args.command == "detector" else None
    backup_writer = BackupWriter(run, backup_directory, save_periods[0], args)
    train_model(
        args.cfg,
        args.data,
        weights=args.weights,
        names=names,
        scratch=args.weights is None,
        keep_seen=not args.clear,
        out=run.directory,
        device=_get_training_device(args),
        on_validation=backup_writer.on_validation,
        on_save=backup_writer.on_save,
        on_step=LossPrinter(is_classifier=args.command == "classifier"),
        threads=args.threads,
        save_every=save_periods,
        format=get_label_format(args.data) if args.command == "detector" else None,
        validate_every=args.mAP_epochs,
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"Saving weights to {backup_writer.publish_weights(run.last, 'final')}")
    return 0


def _get_training_device(args: Namespace) -> str:
    """In a worker of torchrun, CUDA_VISIBLE_DEVICES has already selected the GPUs."""
    return "auto" if RUN_DIRECTORY_VARIABLE in os.environ and not args.nogpu else get_device(args)


def _start_torchrun(args: Namespace, run: Run) -> int:
    """Start one process per GPU. They split each batch, so the learning rate is unchanged."""
    visible_devices = [
        device for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device
    ]
    gpus = [
        visible_devices[gpu_index] if gpu_index < len(visible_devices) else str(gpu_index)
        for gpu_index in args.gpus
    ]
    environment = os.environ | {
        RUN_DIRECTORY_VARIABLE: str(run.directory),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
    }
    torchrun_arguments = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        *torchrun_arguments,
        f"--nproc-per-node={len(gpus)}",
        "-m",
        "--",
    ]
    with subprocess.Popen(
        [*command, "darknet_py", args.command, *args.arguments], env=environment
    ) as workers:
        try:
            return workers.wait()
        except KeyboardInterrupt:
            workers.terminate()  # the workers save a checkpoint before they exit
            workers.wait()
            raise


class BackupWriter:
    """Copies a run's weights to the backup directory, and its chart to the working directory."""

    def __init__(self, run: Run, backup_directory: Path, period: int, args: Namespace) -> None:
        self.run, self.backup_directory, self.stem = run, backup_directory, Path(args.cfg).stem
        self.period, self.args = period, args
        self._written_paths: set[Path] = set()
        self._is_map_due, self._best_map = False, 0.0

    def on_validation(self, *_: object) -> None:
        self._is_map_due = self.args.map and self.args.command == "detector"

    def on_save(self, run: Run, step: int) -> None:
        if step % self.period == 0:
            self.publish_weights(run.last, step)
        # On Windows, a file that another program has open is copied at a later save.
        with handle_errors(log_as_warning):
            self.publish_weights(run.last, "last")
        with handle_errors(log_as_warning):
            if self._is_map_due:
                self._report_map()
            elif self.args.command == "classifier" and self.args.topk and run.best.exists():
                self.publish_weights(run.best, "best")
        for name in ("chart.png", f"chart_{self.stem}.png") if run.chart.exists() else ():
            with handle_errors(log_as_warning):
                self._copy_file(run.chart, Path(name))

    def _report_map(self) -> None:
        """Print Darknet's mAP at -iou_thresh, which also selects CFG_best.weights."""
        self._is_map_due, weights_path = False, find_latest_version(self.run.last)
        device = _get_training_device(self.args)
        with suppress_logging():
            detector = Detector(self.run.directory, weights_path, device=device)
            mean_ap = print_map_report(detector, self.args, points=0)
        print(f"\n mean_average_precision (mAP@{self.args.iou_thresh:.2f}) = {mean_ap:f} ")
        if mean_ap >= self._best_map:
            print("New best mAP!")
            self.publish_weights(self.run.last, "best")
            self._best_map = mean_ap

    def publish_weights(self, weights_path: Path, suffix: object) -> Path:
        return self._copy_file(
            find_latest_version(weights_path),
            self.backup_directory / f"{self.stem}_{suffix}.weights",
        )

    def _copy_file(self, source_path: Path, target_path: Path) -> Path:
        if not is_replaceable(
            target_path, self._written_paths.__contains__
        ):  # an earlier run wrote it
            self.run.replaced.mkdir(exist_ok=True)
            target_path.copy_into(self.run.replaced, preserve_metadata=True)
        with write_atomically(target_path) as temporary_path:
            source_path.copy(temporary_path)
        self._written_paths.add(target_path)
        return target_path


class LossPrinter:
    """Prints Darknet's log line after each step, which users' scripts parse to plot the loss."""

    def __init__(self, is_classifier: bool) -> None:
        self.is_classifier, self._last_time = is_classifier, time.monotonic()
        self._average_loss: float | None = None

    def __call__(self, step: Step) -> None:
        seconds, self._last_time = time.monotonic() - self._last_time, time.monotonic()
        self._average_loss = (
            step.loss if self._average_loss is None else 0.9 * self._average_loss + 0.1 * step.loss
        )
        remaining_hours = step.remaining * seconds / 3600
        prefix, average_label = f" {step.number}", "avg loss"
        if self.is_classifier:
            prefix, average_label = f"{step.number}, {step.epoch:.3f}", "avg"
        print(
            f"{prefix}: {step.loss:f}, {self._average_loss:f} {average_label}, "
            f"{step.learning_rate:f} rate, {seconds:f} seconds, {step.images} images, "
            f"{remaining_hours:f} hours left",
            flush=True,
        )
