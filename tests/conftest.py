import os
import socket
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest
from builders import SMALL_CFG_TEXT, write_model

from darknet_py.base.process import disable_telemetry
from darknet_py.cli import main
from darknet_py.commands.demo import draw_shapes

disable_telemetry()
if "PYTEST_XDIST_WORKER" in os.environ:  # pytest-xdist already runs one worker per core
    os.environ["OMP_NUM_THREADS"] = "1"
SHARED_ROOT = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Use a per-test working directory and cache, no windows, and only loopback hosts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(cv2, "currentUIFramework", lambda: "")  # a window would wait for a key
    original_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_host(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(f"tests may resolve only loopback hosts, got {host}")
        return original_getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_host)


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_ROOT.is_dir():
        pytest.skip("requires the reference data in ../shared")
    return SHARED_ROOT / "data"


@pytest.fixture(scope="session")
def tiny_weights(shared_directory):
    return shared_directory / "models/yolov3-tiny/yolov3-tiny.weights"


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=status, out=stdout, err=stderr.replace(os.sep, "/"))

    return run_command


@pytest.fixture
def small_cfg(tmp_path):
    """Return the path of a two-head cfg with sibling .weights (random) and .names files."""
    return write_model(tmp_path / "small.cfg", SMALL_CFG_TEXT)


@pytest.fixture(scope="session")
def shapes_data(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("shapes")
    draw_shapes(data_directory, {"train": 200, "valid": 20, "test": 20}, seed=1)
    return data_directory


@pytest.fixture(scope="session")
def trained_run(shapes_data, tmp_path_factory):
    """Return the directory of a run trained on `shapes_data`."""
    from darknet_py import train
    from darknet_py.network.config import get_bundled_path

    run_directory = tmp_path_factory.mktemp("trained") / "run"
    return train(
        get_bundled_path("demo"),
        shapes_data,
        scratch=True,
        settings={"max_batches": 250},
        out=run_directory,
    ).folder
