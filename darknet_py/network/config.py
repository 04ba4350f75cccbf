"""The .cfg parser: sections and options with line numbers, and a byte-exact round trip."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path

from darknet_py.base.atomic_write import write_bytes
from darknet_py.base.errors import DarknetError, Problem, enforce_limit
from darknet_py.base.files import PathLike, decode_text, read_bytes
from darknet_py.network import limits

BUNDLED_NETWORKS = (
    "yolov3",
    "yolov3-tiny",
    "yolov3-spp",
    "yolov4",
    "yolov4-tiny",
    "darknet53",
    "tiny-classifier",
)
BUNDLED_NAME_LISTS = ("coco", "voc")
# The cfg directory is inside the package in a wheel, and next to it in a checkout.
_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
BUNDLED_DIRECTORY = (
    _PACKAGE_DIRECTORY / "cfg"
    if (_PACKAGE_DIRECTORY / "cfg").is_dir()
    else _PACKAGE_DIRECTORY.parent / "cfg"
)

# Darknet is case-sensitive, and these keys are not in lower case.
_DARKNET_SPELLINGS = {key.lower(): key for key in ("B1", "B2", "workspace_size_limit_MB")}
# Matches a "key = value  # comment" line. The value is the second of three groups.
VALUE_PATTERN = re.compile(r"([^=]*=[ \t]*)((?:[^#;]*[^#;\s])?)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Option:
    key: str
    value: str  # lower case, and without spaces, which Darknet drops anywhere in a line
    line: int


@dataclass
class Section:
    name: str
    line: int
    options: dict[str, Option] = field(default_factory=dict)


class Config:
    """A parsed cfg. `sections[0]` is [net] and layer i is `sections[i + 1]`."""

    def __init__(self, text: str, source: str = "<cfg>", encoding: str = "utf-8") -> None:
        enforce_limit(source, "bytes", len(text), limits.MAX_CFG_BYTES)
        self.text, self.source, self.encoding = text, source, encoding
        self.lines = io.StringIO(text, newline="").readlines()
        self.sections: list[Section] = []
        self.problems: list[Problem] = []
        for line_number, line in enumerate(self.lines, 1):
            self._parse_line(line_number, line)

    @classmethod
    def read(cls, path: PathLike) -> Config:
        data = read_bytes(Path(path), limits.MAX_CFG_BYTES)
        encoding = decode_text(data, path)[1]
        # Decode all of `data`, so that a byte order mark stays in the text and is written back.
        return cls(data.decode(encoding, "surrogateescape"), str(path), encoding)

    def has_same_text(self, other_config: Config) -> bool:
        return self.text.removeprefix("\ufeff") == other_config.text.removeprefix("\ufeff")

    def encode(self) -> bytes:
        return self.text.encode(self.encoding, "surrogateescape")

    def save(self, path: PathLike) -> None:
        write_bytes(path, self.encode())

    def format_location(self, line: int) -> str:
        return f"{self.source}:{line}"

    def _parse_line(self, line_number: int, line: str) -> None:
        text = re.sub(r"[\s\ufeff]|[#;].*", "", line).lower()
        if not text:
            return
        if re.fullmatch(r"\[[a-z]\w*\]", text):
            self.sections.append(Section(text[1:-1], line_number))
            return
        key, equals, value = text.partition("=")
        options = self.sections[-1].options if self.sections else {}
        last_option = next(reversed(options.values()), None)
        if (
            last_option
            and not equals
            and last_option.value.count("[") > last_option.value.count("]")
        ):
            message = f"{last_option.key} is a multi-line array in brackets, which is not supported"
            hint = (
                f"write comma-separated numbers on one line, as in {last_option.key}=10,14, 23,27"
            )
            raise DarknetError(self.format_location(last_option.line), message, hint)
        if not self.sections or text[0] == "[":
            expected = "a section such as [convolutional]" if self.sections else "[net] first"
            message = f"expected {expected}, got {line.strip()[:60]!r}"
            raise DarknetError(
                self.format_location(line_number), message, "a comment starts with #"
            )
        if not equals and re.fullmatch(r"\w+\]|[a-z_]+:?[-.\d][-.,\d]*|activation:?\w+", text):
            message = f"expected key=value or [section], got {line.strip()[:60]!r}"
            raise DarknetError(self.format_location(line_number), message, "add the missing = or [")
        if not value:
            warning = f"{line.strip()[:60]!r} has no value, and is ignored as in Darknet"
            self.problems.append(
                Problem(self.format_location(line_number), warning, "a comment starts with #")
            )
        elif key not in options:
            options[key] = Option(key, value, line_number)
        elif options[key].value != value:
            first_option = options[key]
            warning = (
                f"duplicate key {key}; as in Darknet, "
                f"{first_option.value} on line {first_option.line} is used"
            )
            self.problems.append(
                Problem(self.format_location(line_number), warning, "delete one of the two lines")
            )

    @property
    def _newline(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    def append_lines(self, lines: list[str]) -> Config:
        """Return a copy with `lines` appended."""
        text = self._newline.join([self.text.rstrip("\r\n"), *lines])
        return Config(text, self.source, self.encoding)

    def remove_sections(self, indices: set[int]) -> Config:
        """Return a copy without the sections at `indices` and their trailing blank lines.

        Comment lines are kept.
        """
        removed_line_numbers = set[int]()
        for index in indices:
            start_line, *next_start_lines = (
                section.line for section in self.sections[index : index + 2]
            )
            removed_line_numbers.update(
                range(start_line, next_start_lines[0] if next_start_lines else len(self.lines) + 1)
            )
        lines = (
            line
            for line_number, line in enumerate(self.lines, 1)
            if line_number not in removed_line_numbers or line.lstrip().startswith(("#", ";"))
        )
        return Config("".join(lines), self.source, self.encoding)

    def replace_size(self, width: int, height: int) -> Config:
        return self.replace_values({(0, "width"): width, (0, "height"): height})

    def replace_values(self, changes: dict[tuple[int, str], object]) -> Config:
        """Return a copy with `changes`, values by (section index, key). No other byte differs."""
        lines, newline = list(self.lines), self._newline
        insertions: dict[int, list[str]] = {}
        for (index, key), value in changes.items():
            section = self.sections[index]
            value = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
            if re.search(r"[\r\n#;]", f"{key}{value}") or not re.fullmatch(r"\w+", key):
                raise DarknetError(self.source, f"{key}={value} is not a valid cfg line")
            option, key = section.options.get(key.lower()), _DARKNET_SPELLINGS.get(key.lower(), key)
            if option is None:
                last_line = max(
                    [section.line, *(existing.line for existing in section.options.values())]
                )
                insertions.setdefault(last_line, []).append(f"{key}={value}{newline}")
            elif option.value != str(value) and (
                match := VALUE_PATTERN.match(lines[option.line - 1])
            ):
                prefix = re.sub(f"(?i){key}", key, match[1])
                lines[option.line - 1] = f"{prefix}{value}{match[3]}"
        for last_line, new_lines in insertions.items():
            line_ending = "" if lines[last_line - 1].endswith(("\n", "\r")) else newline
            lines[last_line - 1] += line_ending + "".join(new_lines)
        return Config("".join(lines), self.source, self.encoding)


def get_bundled_path(name: str, suffix: str = ".cfg") -> Path:
    """Return the path of a cfg or a .names file that ships with the package."""
    return BUNDLED_DIRECTORY / f"{name}{suffix}"
