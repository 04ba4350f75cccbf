from pathlib import Path

import pytest

from darknet_py import DarknetError
from darknet_py.base.files import read_rows, read_text
from darknet_py.base.yaml_files import has_key
from darknet_py.datasets.formats.xml_files import read_xml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_read_rows_detects_encoding_from_byte_order_mark(encoding):
    Path("a.txt").write_bytes("\ufeff猫\r\ndog".encode(encoding))
    assert read_rows(Path("a.txt")) == [(1, "猫"), (2, "dog")]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_read_text_rejects_utf16_without_byte_order_mark_and_utf32(encoding):
    Path("a.txt").write_bytes("cat".encode(encoding))
    with pytest.raises(DarknetError, match="save it as UTF-8"):
        read_text(Path("a.txt"))


XML_TEXT = "<a><path>{}</path>\n<!-- <object> -->\n<object>é</object></a>"


@pytest.mark.parametrize(
    "xml_bytes",
    [
        ('<?xml version="1.0" encoding="ISO-8859-1"?>' + XML_TEXT).encode("latin-1"),
        ('<?xml version="1.0" encoding="utf-16"?>' + XML_TEXT).encode("utf-8"),
        ('<?xml version="1.0" encoding="utf-8"?>' + XML_TEXT).encode("utf-16"),
        (' <?xml version="1.0"?>' + XML_TEXT).encode("utf-8-sig"),
        ('\n<?xml version="1.0" encoding="ISO-8859-1"?>' + XML_TEXT.replace("\n", "", 1)).encode(
            "latin-1"
        ),
        ('<?xml version="1.0" encoding="us-ascii"?>' + XML_TEXT).encode(),
        XML_TEXT.encode().replace(b"{}", "桌面".encode("gbk")),
    ],
)
def test_read_xml_keeps_text_and_line_number_for_any_encoding_or_declaration(xml_bytes):
    Path("a.xml").write_bytes(xml_bytes)
    (element,) = read_xml(Path("a.xml")).iter("object")
    assert (element.text, element.sourceline) == ("é", 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"train" : x', True),
        ("{train: x, names: [a]}", True),
        ("train: x\n\tbroken", True),
        ("steps:\n  train: x", False),
        ("note: |\n  train: x", False),
        ("{% template %}", False),
    ],
)
def test_has_key_matches_only_top_level_yaml_keys(text, expected):
    Path("a.yaml").write_text(text)
    assert has_key(Path("a.yaml"), "train") == expected
