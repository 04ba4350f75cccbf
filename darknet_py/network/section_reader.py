"""Typed access to one cfg section, with Darknet's rules for parsing numbers."""

import re
from collections.abc import Collection, Iterable

from darknet_py.base.errors import DarknetError, Problem, suggest_match
from darknet_py.network.config import Config, Section

INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,18}")
FLOAT_PATTERN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?")
MAX_MAGNITUDE = 1e18


class SectionReader:
    """Reads a section's values, and records which keys have been read."""

    def __init__(self, config: Config, section: Section, problems: list[Problem]) -> None:
        self.config, self.section, self.problems = config, section, problems
        self.read_keys: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.section.options

    def format_location(self, key: str = "") -> str:
        """Return the file and line of `key`, or of the section if `key` is absent."""
        return self.config.format_location(self.section.options.get(key, self.section).line)

    def create_error(self, key: str, message: str, hint: str = "") -> DarknetError:
        return DarknetError(self.format_location(key), message, hint)

    def add_warning(self, key: str, message: str, hint: str = "") -> None:
        self.problems.append(Problem(self.format_location(key), message, hint))

    def read_text(self, key: str) -> str | None:
        self.read_keys.add(key)
        return self.section.options[key].value if key in self else None

    def read_number(
        self,
        key: str,
        default: float,
        minimum: float = -MAX_MAGNITUDE,
        maximum: float = MAX_MAGNITUDE,
    ) -> float:
        return self._read_scalar(key, default, FLOAT_PATTERN, minimum, maximum)

    def read_integer(
        self, key: str, default: int, minimum: int = 0, maximum: float = MAX_MAGNITUDE
    ) -> int:
        return int(self._read_scalar(key, default, INTEGER_PATTERN, minimum, maximum))

    def read_flag(self, key: str, default: bool = False) -> bool:
        return self._read_scalar(key, default, INTEGER_PATTERN, -MAX_MAGNITUDE, MAX_MAGNITUDE) != 0

    def read_numbers(self, key: str, pattern: re.Pattern[str] = FLOAT_PATTERN) -> tuple[float, ...]:
        text = (self.read_text(key) or "").rstrip(",")
        return tuple(self._parse_number(key, item, pattern) for item in text.split(",") if text)

    def read_integers(self, key: str) -> tuple[int, ...]:
        return tuple(map(int, self.read_numbers(key, INTEGER_PATTERN)))

    def read_references(self, key: str) -> tuple[int, ...]:
        """Return the layer indices in `key` as written: negative is relative to this layer."""
        text = self.read_text(key)
        if text is None:
            message = f"[{self.section.name}] is missing {key}, the indices of its input layers"
            raise self.create_error(key, message, f"add a line such as {key}=-1")
        if text.endswith(","):
            message = f"{key} ends in a comma, which Darknet parses as an extra index, layer 0"
            raise self.create_error(key, message, "delete the comma, or write the 0")
        return self.read_integers(key)

    def read_choice(
        self, key: str, default: str, choices: Collection[str], suggested: Collection[str] = ()
    ) -> str:
        """Return the value of `key`, or raise DarknetError if it is not in `choices`.

        The hint for a misspelt value is the closest match in `suggested`, which defaults to
        `choices`.
        """
        value = self.read_text(key) or default
        if value not in choices:
            hint = suggest_match(
                value, suggested or choices, f"supported values: {', '.join(choices)}"
            )
            raise self.create_error(key, f"{key}={value} is not supported", hint)
        return value

    def reject_keys(self, *keys: str, neutral: str = "0") -> None:
        """Raise DarknetError if any of `keys` has a value other than `neutral`.

        These keys change Darknet's results and are not implemented here.
        """
        for key in keys:
            text = self.read_text(key) or neutral
            if text != neutral and not (
                FLOAT_PATTERN.fullmatch(text)
                and FLOAT_PATTERN.fullmatch(neutral)
                and float(text) == float(neutral)
            ):
                hint = "delete the line to retrain without it; weights trained with it need Darknet"
                raise self.create_error(key, f"{key}={text} is not supported", hint)

    def warn_unknown_keys(self, extra_keys: Iterable[str]) -> None:
        valid_keys = self.read_keys.union(extra_keys)
        for index, key in enumerate(key for key in self.section.options if key not in valid_keys):
            hint = (
                suggest_match(key, sorted(valid_keys)) if index + len(self.problems) < 100 else ""
            )
            self.add_warning(key, f"unknown key {key} in [{self.section.name}] is ignored", hint)

    def _read_scalar(
        self, key: str, default: float, pattern: re.Pattern[str], minimum: float, maximum: float
    ) -> float:
        text = self.read_text(key)
        if text is not None and re.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+)?", text):
            hint = f"write {key}={text.replace(',', '.' if pattern is FLOAT_PATTERN else '')}"
            raise self.create_error(
                key, f"{key}={text} has a comma, at which Darknet stops parsing", hint
            )
        value = default if text is None else self._parse_number(key, text, pattern)
        if not minimum <= value <= maximum:
            bound = f"at least {minimum:,}" if value < minimum else f"at most {maximum:,}"
            message = f"{key}={text} is out of range" if text else f"{key} is missing"
            raise self.create_error(key, message, f"set {key} to {bound}")
        return value

    def _parse_number(self, key: str, text: str, pattern: re.Pattern[str]) -> float:
        """Parse the longest numeric prefix of `text`, like C's atoi and atof."""
        match = pattern.match(text)
        if match is None or abs(float(match[0])) > MAX_MAGNITUDE:
            hint = "use digits, with a decimal point for a fraction"
            raise self.create_error(key, f"expected a number for {key}, got {text[:40]!r}", hint)
        if not re.fullmatch(r"(\.0*)?", text[match.end() :]):
            self.add_warning(key, f"as in Darknet, {text[:40]!r} in {key} is read as {match[0]}")
        return float(match[0])
