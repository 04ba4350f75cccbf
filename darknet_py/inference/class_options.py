"""The options that name classes: `classes`, and `conf` with a threshold for each class."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, cast

import numpy as np

from darknet_py.base.atomic_write import write_text
from darknet_py.base.errors import DarknetError, suggest_match
from darknet_py.base.files import PathLike, check_format_version, read_json
from darknet_py.models.names import Names, find_name
from darknet_py.yolo import CONF

type Classes = Iterable[str | int] | str | int
type Confidence = float | Mapping[Any, float] | PathLike

THRESHOLDS_FORMAT = 1


def check_fraction(location: PathLike, value: Any) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) <= 1):
        message = f"expected a number between 0 and 1, got {value!r}"
        raise DarknetError(location, message, "write 25% as 0.25")


def resolve_class_ids(classes: Classes, names: Names) -> list[int]:
    """Return the unique ids of `classes`, which are class names or ids."""
    is_iterable = isinstance(classes, Iterable) and not isinstance(classes, str)
    requested_classes = cast(Iterable[str | int], classes if is_iterable else [classes])
    return list(dict.fromkeys(_resolve_class_id(name, names) for name in requested_classes))


def _resolve_class_id(name: str | int, names: Names, location: PathLike = "classes") -> int:
    class_id = find_name(name, names) if isinstance(name, str) else None
    if class_id is None and str(name).isdecimal() and int(name) < len(names):
        class_id = int(name)
    if class_id is None:
        hint = suggest_match(str(name), names, f"available classes: {', '.join(names[:100])}")
        raise DarknetError(location, f"the model has no class {name!r}", hint)
    return class_id


def resolve_thresholds(conf: Confidence, names: Names) -> np.ndarray:
    """Return each class's threshold. A class that `conf` does not name has the default, CONF."""
    location: PathLike = "conf"
    if isinstance(conf, Mapping):
        pairs = list(conf.items())
    elif isinstance(conf, str) and "=" in conf and not conf.lower().endswith(".json"):
        pairs = [_parse_pair(text) for text in conf.split(",") if text.strip()]
    elif isinstance(conf, str | os.PathLike) and Path(conf).suffix.lower() == ".json":
        location, pairs = conf, _read_thresholds_file(Path(conf))
    else:
        check_fraction(location, conf)
        return np.full(len(names), conf, float)
    thresholds = np.full(len(names), np.nan)
    for name, value in pairs:
        class_id = _resolve_class_id(name, names, location)
        check_fraction(f"{location}: {name}", value)
        if not np.isnan(thresholds[class_id]):
            message = f"the class {names[class_id]!r} has two thresholds"
            raise DarknetError(location, message, "remove one of them")
        thresholds[class_id] = value
    return np.nan_to_num(thresholds, nan=CONF)


def _parse_pair(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name.strip():
            return name.strip(), float(value)
    except ValueError:
        pass
    message = f"expected CLASS=NUMBER, got {text!r}"
    raise DarknetError("conf", message, "write it as open=0.2,short=0.1")


def _read_thresholds_file(path: Path) -> list[tuple[str, float]]:
    """Read the file that `eval` writes, or a plain JSON object of thresholds by class."""
    pairs = read_json(path, object_pairs_hook=tuple)  # a dict would hide a duplicate class
    if not isinstance(pairs, tuple):
        hint = 'write it as {"open": 0.2, "short": 0.1}, or with `eval --out`'
        raise DarknetError(path, "expected a JSON object of thresholds", hint)
    document = dict(pairs)
    if not isinstance(document.get("thresholds"), tuple):
        return list(pairs)
    check_format_version(path, document.get("format", THRESHOLDS_FORMAT), THRESHOLDS_FORMAT)
    return list(document["thresholds"])


def write_thresholds_file(path: Path, thresholds: Mapping[str, float], **notes: Any) -> None:
    """Write `thresholds` by class name, with `notes` on how they were chosen."""
    document = {"format": THRESHOLDS_FORMAT, "thresholds": thresholds, **notes}
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False) + "\n")


def list_class_keys(names: Names) -> list[str]:
    """Return for each class a key that selects it: its name or, if that is repeated, its id."""
    name_counts = Counter(names)
    return [name if name_counts[name] == 1 else str(index) for index, name in enumerate(names)]
