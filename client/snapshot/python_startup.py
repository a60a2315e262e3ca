"""Makes a job's Python import the frozen code where it would import the work tree's, as after `pip install -e .`.

A copy has this file as sitecustomize.py, in a directory that is first in the job's PYTHONPATH. So it runs in whichever
environment the script activates, once that has read its .pth files. It must work in any Python 3 from 3.6 on, and
cannot import batchyard. Beside it, the file `roots` has the paths of the work tree and of the copy.
"""

import os
import sys

_DIRECTORY = os.path.dirname(os.path.abspath(__file__))


def _frozen_path(path: str, work_tree: str, copy: str) -> str:
    """A path that the copy reaches only through a link, such as that of .venv, stays as it is."""
    real_path = os.path.realpath(path)
    if not os.path.isabs(path) or not (real_path + "/").startswith(work_tree + "/"):
        return path
    in_copy = copy + real_path[len(work_tree) :]
    exists = os.path.exists(in_copy) or os.path.exists(in_copy + ".py")
    return in_copy if exists and os.path.realpath(in_copy) == in_copy else path


def _turn_imports_to_copy() -> None:
    with open(os.path.join(_DIRECTORY, "roots"), "rb") as file:
        roots = os.fsdecode(file.read()).split("\0")
    sys.path[:] = [_frozen_path(path, *roots) for path in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools' import hook
            packages = getattr(module, "MAPPING", {})
            packages.update({package: _frozen_path(path, *roots) for package, path in packages.items()})
            for paths in getattr(module, "NAMESPACES", {}).values():
                paths[:] = [_frozen_path(path, *roots) for path in paths]


def _run_hidden_sitecustomize() -> None:
    """The environment may have a module of this name too."""
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _DIRECTORY]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        sys.modules[__name__] = this_module
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _turn_imports_to_copy()
    _run_hidden_sitecustomize()
