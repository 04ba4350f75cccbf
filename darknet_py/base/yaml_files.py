"""Reading of YAML files, including those written by other tools."""

from itertools import pairwise
from pathlib import Path

import yaml

from darknet_py.base.errors import DarknetError, log
from darknet_py.base.files import MAX_TEXT_BYTES, read_text

MAX_YAML_BYTES = 1_000_000
MAX_EXPANSION = 10
_START_TOKENS = (
    yaml.BlockMappingStartToken,
    yaml.BlockSequenceStartToken,
    yaml.FlowMappingStartToken,
)
_END_TOKENS = (yaml.BlockEndToken, yaml.FlowMappingEndToken)


def read_yaml(path: Path) -> dict:
    try:
        # BaseLoader keeps every value as a string, so that a class named "no" is not False.
        document = yaml.load(text := _read_yaml_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
        _check_expansion(document, MAX_EXPANSION * len(text), path)
    except (yaml.YAMLError, RecursionError) as error:
        raise _create_yaml_error(path, error) from error
    return document if isinstance(document, dict) else {}


def _check_expansion(document: object, limit: int, path: Path) -> None:
    """Raise DarknetError if `document` has over `limit` characters with its aliases expanded."""
    pending_values, size = [document], 0
    while pending_values:
        value = pending_values.pop()
        size += len(value) if isinstance(value, str | list | dict) else 0
        if size > limit:
            message = f"its aliases expand it to over {MAX_EXPANSION} times its size"
            raise DarknetError(path, message, "write the values out, without * and &")
        if isinstance(value, list | dict):
            pending_values += value.values() if isinstance(value, dict) else value


def has_key(path: Path, key: str) -> bool:
    """Return whether `path` has the top-level `key`. Invalid YAML is scanned up to its error."""
    depth = 0
    try:
        for token, next_token in pairwise(
            yaml.scan(_read_yaml_text(path, MAX_TEXT_BYTES), yaml.BaseLoader)
        ):
            if isinstance(token, _START_TOKENS):
                depth += 1
            elif isinstance(token, _END_TOKENS):
                depth -= 1
            if (
                depth == 1
                and isinstance(token, yaml.KeyToken)
                and getattr(next_token, "value", None) == key
            ):
                return True
    except yaml.YAMLError as error:
        log.warning("%s: invalid YAML; skipped", _create_yaml_error(path, error).problem.where)
    return False


def _read_yaml_text(path: Path, limit: int) -> str:
    """Read `path`, replacing no-break spaces (pasted from web pages): YAML parses them as text."""
    return read_text(path, limit).replace("\xa0", " ")


def _create_yaml_error(path: Path, error: Exception) -> DarknetError:
    mark = getattr(error, "problem_mark", None)
    location = f"{path}:{mark.line + 1}" if mark else path
    message = f"invalid YAML: {getattr(error, 'problem', error)}"
    return DarknetError(location, message, "write `key: value`, and indent with spaces")
