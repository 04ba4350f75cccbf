"""Text rendering, in any script for which a font is installed."""

import threading
from functools import cache, lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from darknet_py.base.errors import log

DEFAULT_FONT = "sans"  # denotes Pillow's bundled font
_FONT_LOCK = threading.Lock()  # FreeType faces are not thread-safe


def get_line_height(font_size: int) -> int:
    return round(font_size * 1.35)


# A small cache, because entries fragment the heap between frame buffers: thousands cost 600 MB.
@lru_cache(64)
def render_text(
    text: str, font: str, font_size: int, background: tuple[int, ...], margin: int = 0
) -> np.ndarray:
    """Render `text` as one black line on `background`. The array is cached, so it is read-only."""
    line = " ".join(text.splitlines())
    with _FONT_LOCK:
        face = _load_font_face(font, font_size)
        width = max(round(face.getlength(line)) + 2 * margin, 1)
        image = Image.new("RGB", (width, get_line_height(font_size)), background)
        ImageDraw.Draw(image).text((margin, font_size), line, "black", face, "ls")
    return np.asarray(image)


@lru_cache(64)
def _load_font_face(font: str, font_size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return (
        ImageFont.load_default(font_size)
        if font == DEFAULT_FONT
        else ImageFont.truetype(font, font_size)
    )


@cache
def find_name_font(name: str) -> str | None:
    """Return a font for the class `name`, or warn and return None: its class id is drawn then."""
    font = find_font(name)
    if font is None:
        log.warning(
            "no installed font can render %s, so its class id is drawn\n"
            "hint: install one, such as Debian's fonts-noto-core or fonts-noto-cjk",
            name,
        )
    return font


def find_font(text: str) -> str | None:
    """Return DEFAULT_FONT or the path of a system font with every glyph of `text`, or None."""
    if text.isascii():
        return DEFAULT_FONT
    from matplotlib import font_manager, ft2font

    def get_font_sort_key(font: font_manager.FontEntry) -> tuple:
        return font.style != "normal", font.weight != 400, "Sans" not in font.name, font.fname

    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]
    paths = [font.fname for font in sorted(fonts, key=get_font_sort_key)]
    # matplotlib's list is cached, and misses fonts that were installed after it was built.
    for path in dict.fromkeys(paths + font_manager.findSystemFonts()):
        try:
            font = ft2font.FT2Font(path)
        except OSError, RuntimeError:
            continue
        if font.scalable and all(font.get_char_index(ord(character)) for character in text):
            return path
    return None
