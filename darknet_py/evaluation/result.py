"""The base class of detector and classifier evaluations: JSON, tables and the report."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from darknet_py.base.files import PathLike
from darknet_py.base.terminal import format_table
from darknet_py.datasets.samples import Sample
from darknet_py.evaluation.comparison import (
    Candidate,
    ResampledMetrics,
    compare_candidates,
    format_comparison,
)
from darknet_py.evaluation.error_analysis import MAX_LISTED_IMAGES, ImageErrorReport
from darknet_py.inference.detections import Detections
from darknet_py.media.output_manifest import OutputDirectory
from darknet_py.models.names import Names

MAX_PRINTED_IMAGES = 5

type FileWriters = dict[str, Callable[[Path], None]]  # by file name


@dataclass(frozen=True, repr=False)
class Evaluation(ABC):
    """Predictions and labels that have the same class ids. Metrics are in 0..1."""

    samples: list[Sample]
    detections: list[Detections]  # for each sample
    names: Names
    category_ids: list[int]
    protocol: str
    model: str = ""  # the path of its cfg
    baseline: Evaluation | None = None  # of another model, on the same samples

    @cached_property
    @abstractmethod
    def metrics(self) -> dict[str, Any]:
        """The metrics, by their keys in `eval --json`."""

    @cached_property
    @abstractmethod
    def error_reports(self) -> list[ImageErrorReport]:
        """A report for each image that has an error, by descending weight."""

    @abstractmethod
    def resample_metrics(self, weights: np.ndarray) -> ResampledMetrics:
        """Return the metrics if each image counts as often as a row of `weights` specifies."""

    @abstractmethod
    def format_class_rows(self) -> list[list[str]]:
        """Return a header row and a row for each class."""

    @abstractmethod
    def format_summary(self) -> list[str]:
        """Return lines with the protocol and the main metrics."""

    @abstractmethod
    def get_file_writers(self) -> FileWriters:
        """Return a writer for each file of `save` except the report, which embeds each PNG."""

    @cached_property
    def comparison(self) -> dict[str, Any] | None:
        """The differences from the baseline with their 95% intervals, if there is a baseline."""
        if not self.baseline:
            return None
        candidates = (
            Candidate(result.metrics, result.resample_metrics) for result in (self, self.baseline)
        )
        return compare_candidates(self.samples, *candidates) | {"baseline": self.baseline.model}

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The output of `eval --json`: `metrics` and `get_details()`."""
        return self.metrics | self.get_details()

    def get_details(self) -> dict[str, Any]:
        """Return the keys of `figures` that the validation of a training run does not need."""
        reports = [report.to_dict() for report in self.error_reports[:MAX_LISTED_IMAGES]]
        return {"worst": reports} | ({"comparison": self.comparison} if self.comparison else {})

    def save(self, folder: PathLike, force: bool = False) -> None:
        """Write report.html, its charts, and a detector's thresholds and its boxes as COCO JSON.

        Args:
            folder: The output directory.
            force: Overwrite existing files that darknet_py did not write.

        Raises:
            DarknetError: A file cannot be written, or may not be overwritten.
        """
        from darknet_py.evaluation.report import (
            collect_label_issues,
            create_image_card,
            write_report,
        )

        output = OutputDirectory(folder, (sample.image for sample in self.samples), force)
        writers = self.get_file_writers()
        chart_paths: dict[str, Path] = {}  # the temporary path of each chart, once it is written

        def write_chart(name: str, plot: Callable[[Path], None], path: Path) -> None:
            plot(path)
            chart_paths[Path(name).stem] = path

        for name in [name for name in writers if name.endswith(".png")]:
            writers[name] = partial(write_chart, name, writers[name])
        writers["report.html"] = partial(
            write_report,
            chart_paths=chart_paths,
            model=self.model,
            class_rows=self.format_class_rows(),
            summary=self._format_results(),
            conf=self.metrics.get("best_conf"),
            error_image_count=len(self.error_reports),
            cards=[create_image_card(report) for report in self.error_reports[:MAX_LISTED_IMAGES]],
            label_issues=collect_label_issues(self.error_reports),
        )
        output.write_files(writers)

    def __repr__(self) -> str:
        return f"{format_table(self.format_class_rows())}\n\n{self._format_footer()}"

    def _repr_html_(self) -> str:
        table = tabulate(self.format_class_rows(), "firstrow", "html", disable_numparse=True)
        return f"{table}<pre>{escape(self._format_footer())}</pre>"

    def _format_results(self) -> list[str]:
        return self.format_summary() + (
            format_comparison(self.comparison) if self.comparison else []
        )

    def _format_footer(self) -> str:
        lines = self._format_results() + (["", "worst images"] if self.error_reports else [])
        for image_report in self.error_reports[:MAX_PRINTED_IMAGES]:
            counts = Counter(error.type for error in image_report.errors).items()
            text = ", ".join(f"{count} {error_type}" for error_type, count in counts)
            lines.append(f"  {image_report.sample.image}: {text}")
        return "\n".join(lines)


def format_metric(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"
