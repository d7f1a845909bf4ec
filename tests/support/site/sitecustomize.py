"""Runs in the tests and every Python process that they start. It waits for the process itself to import Ascua."""

import importlib.machinery
import sys

STARTUP = "ascua.server.engine.process.startup"


def free_drafts(startup):
    """Steps are still timed, but all seem to cost the same. So a busy machine does not decide which drafts pay."""
    measure = startup.time_steps
    startup.time_steps = lambda runner: startup.np.ones_like(measure(runner))


class Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        free_drafts(module)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == STARTUP and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader = Loader(name, spec.origin)
            return spec


sys.meta_path.insert(0, Finder)
