"""File type detection from the first bytes, so that errors can name an unexpected file's type."""

import re
from enum import StrEnum
from pathlib import Path

from darknet_py.base.files import read_text_prefix, reject_placeholder, translate_os_errors


class FileType(StrEnum):
    TORCH = "a PyTorch file"
    WEIGHTS = "a Darknet .weights file"
    CFG = "a Darknet cfg"
    DATA = "a Darknet .data file, which describes a data set"
    ONNX = "an ONNX file"
    OPENVINO = "an OpenVINO IR file"
    KERAS = "a Keras or HDF5 file"
    TFLITE = "a LiteRT (TensorFlow Lite) model"
    NCNN = "an NCNN model"
    SAFETENSORS = "a safetensors file"
    ARCHIVE = "an archive"
    IMAGE = "an image"
    VIDEO = "a video"
    JSON = "a JSON file"
    XML = "an XML file"
    MODEL_YAML = "an Ultralytics model description"
    DATA_YAML = "a data.yaml, which describes a data set"
    LABELS = "a YOLO label file"
    IMAGE_LIST = "a list of images"
    BINARY = "a binary file of unknown type"
    TEXT = "a text file"


EXPORTED_TYPES = (FileType.ONNX, FileType.OPENVINO)
# The first matching pattern determines the type.
_BINARY_SIGNATURES = {
    rb"PK\x03\x04.{20,200}data\.pkl|\x80[\x02-\x05]": FileType.TORCH,
    rb"PK\x03\x04|\x1f\x8b|7z\xbc\xaf|Rar!|\xfd7zXZ|.{257}ustar *\0": FileType.ARCHIVE,
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|BM....\0\0\0\0|RIFF....WEBP": FileType.IMAGE,
    rb"....ftyp(hei|avif|mif1)": FileType.IMAGE,
    rb"....ftyp|RIFF....AVI|\x1a\x45\xdf\xa3": FileType.VIDEO,
    rb"<\?xml[^>]*>\s*<net name=": FileType.OPENVINO,
    rb"\x89HDF": FileType.KERAS,
    rb"7767517\r?\n": FileType.NCNN,
    rb"....TFL3": FileType.TFLITE,
    rb"....\0\0\0\0\{\"": FileType.SAFETENSORS,
    rb"\x08[\x01-\x10]\x12": FileType.ONNX,
    rb"\0\0\0\0[\0-\x02]\0\0\0.\0\0\0": FileType.WEIGHTS,
}
_TEXT_SIGNATURES = {
    r"(?mi)^\s*\[(net|network|convolutional|conv)\]": FileType.CFG,
    r"(?mi)^\s*(train|valid|names|backup)\s*=": FileType.DATA,
    r'\A\s*(\{\s*"|\[\s*["{])': FileType.JSON,
    r"\A\s*<(\?xml|[a-zA-Z][^\n]*>\s*<[\s\S]*(\S</|/>))": FileType.XML,
    r"(?m)^backbone\s*:": FileType.MODEL_YAML,
    r"(?m)^(train|names)\s*:": FileType.DATA_YAML,
    r"\A\s*\d+([ \t]+[01]?\.\d+){4}": FileType.LABELS,
    r"(?i)\A\s*[^\n]+\.(jpe?g|png|bmp)\s*(\n|\Z)": FileType.IMAGE_LIST,
    r"\A(?!.?\0)[^\0]*\0": FileType.BINARY,
}
_PREFIX_BYTES = 4096


def detect_file_type(path: Path) -> FileType | None:
    """Return the type of `path`, or None if it is not a regular file: a pipe is readable once."""
    if not path.is_file():
        return None
    with translate_os_errors(path), path.open("rb") as file:
        prefix = file.read(_PREFIX_BYTES)
    reject_placeholder(path, prefix)
    for pattern, file_type in _BINARY_SIGNATURES.items():
        if re.match(pattern, prefix, re.DOTALL):
            return file_type
    text = read_text_prefix(path, _PREFIX_BYTES)
    return next(
        (file_type for pattern, file_type in _TEXT_SIGNATURES.items() if re.search(pattern, text)),
        FileType.TEXT,
    )
