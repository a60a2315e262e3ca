"""The files of NVIDIA's driver that a container needs from its node.

They must match the node's kernel module, so no image has them. The other vendors' libraries are part of the image.
"""

import os
import re
import shutil
import subprocess

from batchyard.sched.model.container import ContainerMount
from batchyard.sched.model.environment import Variables

# NVIDIA's own images look in these.
_LIBRARY_DIRECTORY = "/usr/local/nvidia/lib64"
_PROGRAM_DIRECTORY = "/usr/local/nvidia/bin"
_PROGRAMS = ("nvidia-smi", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server")
# A 64-bit library of the driver, in the output of `ldconfig -p`.
_LIBRARY_LINE = re.compile(
    r"^\s*(?P<name>lib(?:cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+)\.so\S*) \([^)]*64[^)]*\) => (?P<path>.+)$",
    re.MULTILINE,
)


def driver_mounts(search_path: str) -> list[ContainerMount]:
    """None on a node without that driver."""
    sources: dict[str, str] = {}  # by target
    if ldconfig := shutil.which("ldconfig", path=f"{search_path}:/sbin"):
        listing = subprocess.run([ldconfig, "-p"], capture_output=True).stdout
        for match in _LIBRARY_LINE.finditer(os.fsdecode(listing)):
            sources.setdefault(f"{_LIBRARY_DIRECTORY}/{match['name']}", match["path"])
    for name in _PROGRAMS:
        if program := shutil.which(name, path=search_path):
            sources[f"{_PROGRAM_DIRECTORY}/{name}"] = program
    return [
        ContainerMount(os.fsencode(os.path.realpath(source)), os.fsencode(target), read_only=True)
        for target, source in sources.items()
        if os.path.exists(source)
    ]


def with_driver_paths(variables: Variables) -> Variables:
    """An image's variables, changed so that its programs find what `driver_mounts` has mounted."""
    changed = dict(variables)
    for name, directory in (("PATH", _PROGRAM_DIRECTORY), ("LD_LIBRARY_PATH", _LIBRARY_DIRECTORY)):
        directories = [each for each in variables.get(name, "").split(":") if each]
        changed[name] = ":".join(dict.fromkeys([*directories, directory]))
    return changed
