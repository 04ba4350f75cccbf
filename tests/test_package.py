import re
import shutil
import subprocess
import sys
from pathlib import Path

import darknet_py
from darknet_py.base.dependency_errors import TRAINING_MODULES

ROOT = Path(__file__).parents[1]


def test_package_resolves_all_public_names():
    assert all(getattr(darknet_py, name).__name__ == name for name in darknet_py.__all__)


def test_setup_cfg_lists_all_subpackages():
    package_directory = Path(darknet_py.__file__).parent
    package_names = {
        ".".join(path.parent.relative_to(package_directory.parent).parts)
        for path in package_directory.rglob("*.py")
    }
    assert package_names <= set((package_directory.parent / "setup.cfg").read_text().split())


def test_training_modules_match_requirements_file():
    lines = (ROOT / "requirements/train.txt").read_text().splitlines()
    packages = [line.partition(">=")[0] for line in lines if not line.startswith(("#", "opencv"))]
    assert [name.lower().replace("-", "_") for name in packages] == list(TRAINING_MODULES)


CLI_WITHOUT_TRAINING_MODULES_PROGRAM = f"""
import sys
sys.modules.update(dict.fromkeys({TRAINING_MODULES}))
from darknet_py.cli import main
from darknet_py.nn import devices
devices._has_gpu_driver = lambda: True
for command in sys.argv[1:]:
    print("status", main(command.split()))
"""


def test_commands_without_torch_run_or_name_install_command(small_cfg, shapes_data):
    shutil.copytree(shapes_data / "test", "data")
    expected_statuses = {
        "detect small.cfg data/000.jpg --out output": 0,
        "info small.cfg": 0,
        "check small.cfg data": 0,
        "convert small.cfg small.onnx": 0,
        "train small.cfg data": 1,
        "convert small.cfg small.pt": 1,
        "detect small.cfg data/000.jpg --device cuda": 1,
    }
    command = [sys.executable, "-c", CLI_WITHOUT_TRAINING_MODULES_PROGRAM, *expected_statuses]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    statuses = re.findall(r"status (\d)", process.stdout)
    assert list(map(int, statuses)) == list(expected_statuses.values())
    assert len(re.findall(r"hint: run `pip install .*torch`", process.stderr)) == 3


def test_train_command_exits_without_leak_report(small_cfg, shapes_data):
    command = [sys.executable, "-m", "darknet_py", "train", small_cfg, shapes_data / "test"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "leaked" not in process.stderr


WINDOWS_COLLECTION_PROGRAM = """
import os, signal, sys
import av, cv2, psutil, pytest, torch  # they would load another platform's libraries
for name in ("resource", "fcntl", "pwd", "grp", "termios", "pty"):
    sys.modules[name] = None
for name in ("SIGKILL", "SIGXFSZ", "SIGALRM", "SIGHUP", "SIGSTOP", "alarm"):
    vars(signal).pop(name, None)
for name in ("fork", "register_at_fork", "mkfifo", "posix_fadvise", "sched_getaffinity", "getuid"):
    vars(os).pop(name, None)
sys.exit(pytest.main(["--collect-only", "-p", "no:cacheprovider", sys.argv[1]]))
"""


def test_suite_is_collected_without_unix_modules():
    command = [sys.executable, "-c", WINDOWS_COLLECTION_PROGRAM, Path(__file__).parent]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:]
