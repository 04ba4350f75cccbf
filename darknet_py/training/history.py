"""A run's losses and metrics: the rows of metrics.csv, the chart, and the best validation."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from darknet_py.base.atomic_write import write_text
from darknet_py.base.errors import DarknetError, handle_errors, log_as_warning
from darknet_py.base.files import parse_record
from darknet_py.media.charts import create_chart
from darknet_py.models.run_directory import Run
from darknet_py.training.callbacks import Step

STEP_COLUMNS = ("step", "epoch", "seconds", "learning_rate")
METRIC_LABELS = {"ap50": "AP50", "ap": "AP", "top1": "top-1", "top5": "top-5"}

type Row = dict[str, float]  # STEP_COLUMNS, the loss terms, and after a validation its metrics


@dataclass(frozen=True)
class TrainingResult:
    """The validation metrics of a run's best.weights. `folder`, the run directory, is a MODEL."""

    folder: Path
    ap50: float | None = None
    ap: float | None = None
    is_valid_trained_on: bool = False  # no images were held out, so the metrics are inflated
    top1: float | None = None  # a classifier has these two instead of AP
    top5: float | None = None

    def __str__(self) -> str:
        values = {label: getattr(self, name) for name, label in METRIC_LABELS.items()}
        metrics = ", ".join(
            f"{label} {value:.3f}" for label, value in values.items() if value is not None
        )
        description = "on its training images," if self.is_valid_trained_on else "validation"
        return f"{self.folder}: {description} {metrics}"


@dataclass
class History:
    metric_names: tuple[str, ...]
    rows: list[Row]
    is_valid_trained_on: bool = False
    first_comparable_index: int = 0  # earlier rows were validated with another cfg

    def add_row(self, step: Step, seconds: float) -> None:
        values = step.number, round(step.epoch, 2), round(seconds, 1), step.learning_rate
        self.rows.append(dict(zip(STEP_COLUMNS, values, strict=True)) | step.terms)

    def parse_rows(self, rows: object, path: Path) -> list[Row]:
        """Return the `rows` that were stored in `path`. Raise DarknetError if they are invalid."""
        parsed_rows = parse_record(rows, list[dict[str, int | float]], path)
        for row in parsed_rows:
            keys = STEP_COLUMNS + (self.metric_names if self.is_validated(row) else ())
            if missing_keys := set(keys) - row.keys():
                raise DarknetError(path, f"the file is corrupt: a row lacks {min(missing_keys)}")
        return parsed_rows

    def get_terms(self, row: Row) -> dict[str, float]:
        return {key: row[key] for key in row if key not in STEP_COLUMNS + self.metric_names}

    def is_validated(self, row: Row) -> bool:
        return self.metric_names[0] in row

    def find_best_row(self) -> Row | None:
        """Return the validated row with the highest sum of metrics; on a tie, the latest."""
        rows = filter(self.is_validated, reversed(self.rows[self.first_comparable_index :]))
        return max(rows, key=lambda row: sum(row[name] for name in self.metric_names), default=None)

    def create_result(self, run_directory: Path) -> TrainingResult:
        metrics = {name: (self.find_best_row() or {}).get(name, 0.0) for name in self.metric_names}
        return TrainingResult(
            run_directory, is_valid_trained_on=self.is_valid_trained_on, **metrics
        )

    def format_metrics(self) -> str:
        """Return the metrics of the latest validation as text."""
        if (row := next(filter(self.is_validated, reversed(self.rows)), None)) is None:
            return "not yet validated"
        text = ", ".join(f"{METRIC_LABELS[name]} {row[name]:.3f}" for name in self.metric_names)
        return text + (" on training images" if self.is_valid_trained_on else "")

    def save_metrics(self, run: Run) -> None:
        """Write metrics.csv and chart.png. A failure only warns: Excel locks an open file."""
        term_names = tuple({name: None for row in self.rows for name in self.get_terms(row)})
        with handle_errors(log_as_warning):
            self._write_csv(run.metrics, term_names)
        with handle_errors(log_as_warning):
            self._write_chart(run.chart, term_names)

    def _write_csv(self, path: Path, term_names: tuple[str, ...]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(
            text, STEP_COLUMNS + term_names + self.metric_names, lineterminator="\n"
        )
        writer.writeheader()
        rows = filter(self.get_terms, self.rows)  # a validation before training has no loss
        writer.writerows({key: f"{value:.7g}" for key, value in row.items()} for row in rows)
        write_text(path, text.getvalue())

    def _write_chart(self, path: Path, term_names: tuple[str, ...]) -> None:
        with create_chart(path, 10, 4) as figure:
            loss_axes, metric_axes = figure.subplots(1, 2, sharex=True)
            for axes, keys, style in (
                (loss_axes, term_names, "-"),
                (metric_axes, self.metric_names, ".-"),
            ):
                for key in keys:
                    rows = [row for row in self.rows if key in row]
                    axes.plot(
                        [row["step"] for row in rows], [row[key] for row in rows], style, label=key
                    )
                axes.set_xlabel("step")
                axes.grid(alpha=0.3)
                axes.legend()
            loss_axes.set(title="Loss per image", yscale="log")
            loss_axes.yaxis.set_major_formatter("{x:g}")
            loss_axes.yaxis.set_minor_formatter("")
            title = "Metrics on training images" if self.is_valid_trained_on else "Validation"
            metric_axes.set(title=title, ylim=(0, 1))
