"""Redaction of passwords and tokens from stream URLs."""

import re

_GENERIC_WORDS = (
    "cam|camera|ch|channels?|clip|feed|h26[45]|index|live|main|media|mjpe?g|preview|"
    "stream(?:ing)?|sub|track|video"
)
# A path segment that is too generic to be a secret: live, cam1, Channels, 101 or video.mjpg.
_GENERIC_SEGMENT = re.compile(
    rf"(?:{_GENERIC_WORDS})?[_-]?\d{{0,3}}(?:\.[a-z]\w{{1,4}})?", re.IGNORECASE
)


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", text) is not None


def redact_url(url: str) -> str:
    """Return the scheme, host and generic path segments of `url`; other segments become ***."""
    scheme, _, remainder = url.partition("://")
    user_info, separator, address = remainder.rpartition("@")
    # The "@" may end a password or be part of a query, so the text after it may be secret too.
    if separator and re.search("[/?#]", user_info):
        return f"{scheme}://***"
    host, *segments = re.split("[?#]", address)[0].split("/")
    return "/".join(
        [
            f"{scheme}://{host}",
            *(segment if _GENERIC_SEGMENT.fullmatch(segment) else "***" for segment in segments),
        ]
    )


def redact_secrets(text: str) -> str:
    """Redact any URL in `text`, even one that is quoted, converted to a path or has no scheme."""
    text = re.sub(
        r"(?i)\b(https?|rtsps?|rtmps?|udp|srt):[/\\]+(\S*)",
        lambda match: redact_url(f"{match[1]}://{match[2]}"),
        text,
    )
    return re.sub(r"^[^\s/\\:]{2,}:[^\s/\\]+@([^?]*).*", r"\1", text)
