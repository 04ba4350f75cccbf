"""The supported label formats. If several agree on the same images, the earlier one is used."""

from collections.abc import Sequence
from pathlib import Path

from darknet_py.base.errors import DarknetError, suggest_match
from darknet_py.base.files import read_text_prefix
from darknet_py.datasets.formats.annotation import SidecarFormat, TableFormat
from darknet_py.datasets.formats.coco import COCO
from darknet_py.datasets.formats.csv_table import BOX_ENCODINGS, create_csv_formats
from darknet_py.datasets.formats.cvat import CVAT
from darknet_py.datasets.formats.keras import KERAS
from darknet_py.datasets.formats.labelme import LABELME
from darknet_py.datasets.formats.voc import VOC
from darknet_py.datasets.formats.yolo import YOLO

type Format = SidecarFormat | TableFormat

SIDECAR_FORMATS = (YOLO, VOC, LABELME)
CSV_FORMATS = create_csv_formats()
FORMATS: tuple[Format, ...] = (*SIDECAR_FORMATS, COCO, CVAT, KERAS, *CSV_FORMATS)
FORMATS_BY_OPTION: dict[str, tuple[Format, ...]] = {  # the values of --format
    "yolo": (YOLO,),
    "voc": (VOC,),
    "labelme": (LABELME,),
    "coco": (COCO,),
    "cvat": (CVAT,),
    "keras": (KERAS,),
    "csv": CSV_FORMATS,
    **{f"csv-{encoding}": create_csv_formats(encoding) for encoding in BOX_ENCODINGS},
}
PROBE_BYTES = 1 << 20  # length of the file prefix that is used to detect the format


def is_in_format(path: Path, format: SidecarFormat | TableFormat) -> bool:
    return path.suffix.lower() == format.suffix and bool(
        format.matches_content(read_text_prefix(path, PROBE_BYTES))
    )


def detect_table_format(path: Path, formats: Sequence[Format]) -> TableFormat | None:
    table_formats = (format for format in formats if isinstance(format, TableFormat))
    return next((format for format in table_formats if is_in_format(path, format)), None)


def select_formats(option: str | None) -> tuple[Format, ...]:
    """Return the formats that the value of --format selects, or all for None."""
    if option is None:
        return FORMATS
    if (name := str(option).lower()) not in FORMATS_BY_OPTION:
        message = f"expected one of {', '.join(FORMATS_BY_OPTION)}, got {option!r}"
        raise DarknetError("--format", message, suggest_match(name, FORMATS_BY_OPTION))
    return FORMATS_BY_OPTION[name]


def get_format_option(format_name: str) -> str:
    """Return the value of --format that selects the format `format_name`."""
    options = FORMATS_BY_OPTION.items()
    return next(option for option, formats in options if format_name.startswith(formats[0].name))
