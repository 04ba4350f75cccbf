import pytest

from darknet_py import DarknetError
from darknet_py.base.dependency_errors import translate_import_errors


def test_translate_import_errors_suggests_headless_opencv_when_libgl_is_missing():
    with pytest.raises(DarknetError, match="opencv-python-headless"), translate_import_errors():
        raise ImportError("libGL.so.1: cannot open shared object file: No such file or directory")
