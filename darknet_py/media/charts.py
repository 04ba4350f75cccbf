"""Matplotlib figures that render class names in any script and are saved atomically."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure

from darknet_py.base.atomic_write import write_atomically
from darknet_py.media.text_rendering import DEFAULT_FONT, find_name_font


@contextmanager
def create_chart(
    path: Path, width: float, height: float, names: Sequence[str] = ()
) -> Iterator[Figure]:
    """Yield a `width` x `height` inch figure with fonts for `names`, then save it to `path`."""
    families = ["DejaVu Sans"]
    for font in sorted(filter(None, {find_name_font(name) for name in names} - {DEFAULT_FONT})):
        font_manager.fontManager.addfont(font)
        families.append(font_manager.FontProperties(fname=font).get_name())
    with rc_context({"font.family": families, "text.parse_math": False}):  # names may contain $
        figure = Figure((width, height), dpi=120, layout="constrained")
        yield figure
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path)


def format_class_label(names: Sequence[str], class_id: int) -> str:
    return names[class_id][:30] if find_name_font(names[class_id]) else f"#{class_id}"
