"""An XML parser that tolerates the output of labelling tools."""

from contextlib import suppress
from pathlib import Path

from lxml import etree

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import MAX_TEXT_BYTES, read_bytes

Element = etree._Element

_MISPLACED_DECLARATION = "ERR_RESERVED_XML_NAME"


def read_xml(path: Path) -> Element:
    """Return the root element of `path`. Reject entities, which can expand without bound."""
    data = read_bytes(path, MAX_TEXT_BYTES)
    try:
        return _parse_xml(data, path, encoding=None)
    except DarknetError:
        # .NET declares UTF-16 in UTF-8 files, and labelImg's <path> may be in a legacy encoding.
        with suppress(DarknetError):
            return _parse_xml(data.decode(errors="replace").encode(), path, encoding="utf-8")
        raise


def _parse_xml(data: bytes, path: Path, encoding: str | None) -> Element:
    parser = etree.XMLParser(
        encoding=encoding,
        recover=True,
        resolve_entities=False,
        remove_comments=True,
        remove_pis=True,
    )
    document = data.lstrip()  # a declaration is valid only at offset 0
    blank_line_count = data.count(b"\n", 0, len(data) - len(document))
    try:
        root: Element | None = etree.fromstring(document, parser)
    except etree.XMLSyntaxError:  # also recorded in parser.error_log
        root = None
    dtd = None if root is None else root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():
        raise DarknetError(
            path, "this file defines XML entities, which are unsupported", "remove them"
        )
    for error in parser.error_log.filter_from_fatals():
        if error.type_name != _MISPLACED_DECLARATION:
            hint = "write & as &amp;, and close every tag"
            raise DarknetError(
                f"{path}:{error.line + blank_line_count}",
                f"invalid XML: {error.message.strip()}",
                hint,
            )
    if root is None:
        raise DarknetError(path, "invalid XML: no root element")
    if blank_line_count:
        for element in root.iter():
            element.sourceline = (element.sourceline or 0) + blank_line_count  # type: ignore[misc]
    return root
