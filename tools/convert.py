#!/usr/bin/env python3
"""Convert between .weights, .pt and .onnx: the same command as `darknet-py convert`."""

import sys

from darknet_py.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
