PYTHON_VERSION := $(strip $(shell cat .python-version))
BIN := .venv/bin
INSTALLED := .venv/installed
OPENCV := $(shell sed -n "s/^opencv-python==//p" constraints.txt)

# Prints the interpreter $(1) if it runs and has the version in .python-version.
match_python = $(shell $(1) -c 'import sys; assert "%d.%d" % sys.version_info[:2] == "$(PYTHON_VERSION)"' \
	2>/dev/null && echo $(1))
UV_PYTHON = $(shell uv python find --system $(PYTHON_VERSION) 2>/dev/null)
CANDIDATES = $(or $(PYTHON),python$(PYTHON_VERSION) python3 python $(UV_PYTHON))
INTERPRETER = $(or $(firstword $(foreach name,$(CANDIDATES),$(call match_python,$(name)))), \
	$(error Python $(PYTHON_VERSION) is required, and none of these is that version: $(CANDIDATES). \
	Install it from python.org, with your package manager, or with `uv python install $(PYTHON_VERSION)`. \
	If it is not on PATH, run `make PYTHON=/path/to/python`))

.PHONY: install demo test lint conformance gpu benchmark

install: $(INSTALLED)

# A .venv that is missing, broken or made by another Python version is rebuilt.
ifeq ($(call match_python,$(BIN)/python),)
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg:
	$(INTERPRETER) -m venv --clear .venv || { rm -rf .venv; exit 1; }

$(INSTALLED): .venv/pyvenv.cfg setup.cfg constraints.txt $(wildcard requirements/*.txt)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt pip --upgrade
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,heic,int8,ncnn,track]"
	@# A bare server lacks libGL, and only the build without windows loads there.
	$(BIN)/python -c "import cv2" 2>/dev/null || { \
		$(BIN)/python -m pip uninstall --quiet --yes opencv-python opencv-python-headless && \
		$(BIN)/python -m pip install --quiet --no-deps opencv-python-headless==$(OPENCV); }
	touch $@

demo: install
	$(BIN)/darknet-py demo

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux win32 darwin; do $(BIN)/mypy --platform $$platform || exit; done
	$(BIN)/lint-imports

conformance: install
	$(BIN)/python ../shared/conformance/check.py models
	$(BIN)/python ../shared/conformance/check.py steps
	$(BIN)/python ../shared/conformance/check.py networks

gpu: install
	$(BIN)/python -m pytest tests/gpu
	$(BIN)/python -m benchmarks.gpu

# OpenCV 4 is the baseline, and cannot share an environment with OpenCV 5.
.venv-opencv4/installed: .python-version
	$(INTERPRETER) -m venv --clear .venv-opencv4
	.venv-opencv4/bin/python -m pip install --quiet --constraint constraints.txt av opencv-python-headless==4.14.0.94
	touch $@

benchmark: install .venv-opencv4/installed
	$(BIN)/python -m benchmarks
