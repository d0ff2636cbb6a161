"""For the tests' new interpreters: whole lines of output, and a faster import of torch."""

import gc
import importlib.machinery
import sys


class Finder:
    """No garbage collection while torch is imported, which saves a fifth of that time."""

    @staticmethod
    def find_spec(name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in ("torch", "torch._dynamo") else None
        if spec and gc.isenabled():
            execute = spec.loader.exec_module

            def exec_module(module):
                gc.disable()
                try:
                    execute(module)
                finally:
                    if name == "torch":  # Later, the script may have made objects that must stay visible.
                        gc.freeze()
                    gc.enable()

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder)
# torchrun passes -u, with which `print` writes each word alone, and the ranks' words would mix.
if sys.stdout and sys.stdout.write_through:
    sys.stdout.reconfigure(write_through=False, line_buffering=True)
