"""Holds PyTorch's allocator to a job's share of its GPU.

The node daemon puts a copy first on the job's PYTHONPATH. So any Python 3 may run it, and it hides
the sitecustomize that is there already, which it runs in turn. PyTorch's own variable for this is
an error before 2.10, and a node cannot know which release a job brings.
"""

import os
import sys

_VARIABLE = "MOORAGE_GPU_ALLOCATOR"


def _bound() -> None:
    cuda = sys.modules["torch.cuda"]
    for device in range(cuda.device_count()):
        total = cuda.get_device_properties(device).total_memory
        cuda.set_per_process_memory_fraction(min(1.0, int(os.environ[_VARIABLE]) / total), device)


class _Finder:
    """Finds nothing itself: it waits for torch.cuda to be imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch.cuda":
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)  # type: ignore[arg-type]
        spec = find_spec(name)
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_bound(module: object) -> None:
                load(module)  # type: ignore[arg-type]
                if getattr(module, "__name__", "") == name and os.environ.get(_VARIABLE):
                    # Queued until CUDA starts, so a process that never uses it has no context.
                    getattr(module, "_lazy_call", id)(_bound)

            spec.loader.exec_module = load_and_bound  # type: ignore[method-assign]
        return spec


def _run_hidden() -> None:
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    here = os.path.dirname(os.path.abspath(__file__))
    # A job that another job submitted has that one's node's folder too.
    paths = [os.path.abspath(path) for path in sys.path]
    later = paths[paths.index(here) + 1 :] if here in paths else []
    spec = PathFinder.find_spec("sitecustomize", [path for path in later if path != here])
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get(_VARIABLE, "").isdigit():
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    _run_hidden()
