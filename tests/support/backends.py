"""The implementations that the kernel suites run against."""

import functools
import importlib

NAMES = ["reference", "cpu", "hopper"]


@functools.cache
def backend(name):
    module = importlib.import_module(f"ascua.kernels.{name}")
    return module.kernels(interpret=True) if name == "hopper" else module.kernels()
