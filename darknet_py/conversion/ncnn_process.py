"""A program that runs STEM.param in fp32, and replaces the input in STEM.npz with the outputs.

Its arguments are STEM and the number of outputs.
"""

import sys

import ncnn
import numpy as np


def run_model(stem: str, output_count: int) -> None:
    with np.load(f"{stem}.npz") as arrays:
        # ncnn.Mat has no batch axis, and keeps no reference to the array.
        image = np.ascontiguousarray(arrays["arr_0"])
    with ncnn.Net() as net:
        net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = False
        if net.load_param(f"{stem}.param") or net.load_model(f"{stem}.bin"):
            sys.exit("the layer type is unsupported")
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            results = [extractor.extract(f"out{index}") for index in range(output_count)]
            if any(status for status, _ in results):
                sys.exit("inference failed")
            np.savez(f"{stem}.npz", *(np.array(output) for _, output in results))


if __name__ == "__main__":
    run_model(sys.argv[1], int(sys.argv[2]))
