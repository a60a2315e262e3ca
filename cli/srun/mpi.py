"""Whether a step gets PMI or PMIx, and what serves that in srun.

PMI changes what a program does: its variables make some libraries assume a parallel launch, and an MPI program that a
task starts joins the other tasks or aborts. So, as in Slurm, a step has it only if --mpi or MpiDefault asks. Where
neither says anything, a command that is itself linked to MPICH has asked.
"""

import os
import re
import shutil
import struct
from collections.abc import Callable, Iterable
from typing import BinaryIO, NamedTuple, Protocol

from batchyard.cli.srun.pmi import PmiServer
from batchyard.sched.model.step import StepLayout

# MPICH, and the libraries that share its ABI, such as Intel MPI and MVAPICH. Open MPI's are numbered 20 and up.
_MPICH_LIBRARY = re.compile(rb"libmpi(ch)?(fort|cxx)?\.so\.12")
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_FILE_HEADER = struct.Struct("<40xQ12xH2x")  # e_shoff, e_shnum
_SECTION_HEADER = struct.Struct("<4xI16xQQI20x")  # sh_type, sh_offset, sh_size, sh_link
_DYNAMIC_ENTRY = struct.Struct("<qQ")  # d_tag, d_val
_SHT_DYNAMIC = 6
_DT_NEEDED = 1
_MAX_DYNAMIC_SECTION = 1 << 16  # bytes
_MAX_LIBRARY_NAME = 256


class _ElfSection(NamedTuple):
    type: int
    offset: int
    size: int
    link: int


class ProcessManager(Protocol):
    """srun's side of PMI or PMIx."""

    abort_status: int | None  # if it is set, it is srun's exit status

    def receive(self, rank: int, data: bytes) -> None:
        """Take bytes of the rank's PMI stream."""

    def is_initialized(self, rank: int) -> bool:
        """Whether the rank has joined the MPI job, and has not finalized."""

    def on_ranks_ended(self, ranks: Iterable[int]) -> None:
        """The others may be unable to go on without them."""


def process_manager(
    mpi_type: str, name: str, layout: StepLayout, send: Callable[[int, bytes], object], abort: Callable[[str], object]
) -> ProcessManager:
    """`send` writes to a rank's PMI stream, and `abort` ends the step for the reason that it is given."""
    if not pmix_type(mpi_type):
        return PmiServer(name, tuple(layout.ranks_by_node.values()), send, abort)
    from batchyard.cli.srun.pmix import PmixExchange  # most steps need not pay for the import

    return PmixExchange(layout, send, abort)


def type_list() -> list[str]:
    """The lines of --mpi=list. It has PMIx if this host has libpmix."""
    from batchyard.client.transport.pmix_messages import libpmix_major_version

    lines = ["MPI plugin types are...", "\tnone", "\tpmi2"]
    if version := libpmix_major_version():
        lines += ["\tpmix", f"specific pmix plugin versions available: pmix_v{version}"]
    return lines


def pmix_type(mpi_type: str) -> str:
    """The type if it is one of PMIx, and otherwise empty."""
    return mpi_type if mpi_type.startswith("pmix") else ""


def serves_pmi(mpi_type: str, commands: Iterable[bytes], work_dir: bytes) -> bool:
    """`mpi_type` is from --mpi, or else from MpiDefault."""
    if mpi_type in ("none", "pmi2") or pmix_type(mpi_type):
        return mpi_type == "pmi2"
    return all(_is_linked_to_mpich(command, work_dir) for command in commands)


def _is_linked_to_mpich(command: bytes, work_dir: bytes) -> bool:
    # A task looks for its command in PATH, and then in its working directory.
    in_path = None if b"/" in command else shutil.which(command)
    path = os.path.join(work_dir, in_path or command)
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return any(map(_MPICH_LIBRARY.fullmatch, _needed_libraries(file)))
    except (OSError, ValueError, IndexError, struct.error):  # unreadable, or not well formed
        return False


def _needed_libraries(file: BinaryIO) -> list[bytes]:
    """The DT_NEEDED entries of an ELF file."""

    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    header = read(0, _FILE_HEADER.size)
    if not header.startswith(_ELF_64_LITTLE_ENDIAN):
        return []
    table_offset, count = _FILE_HEADER.unpack(header)
    table = read(table_offset, count * _SECTION_HEADER.size)
    sections = [_ElfSection(*fields) for fields in _SECTION_HEADER.iter_unpack(table)]
    dynamic = next((section for section in sections if section.type == _SHT_DYNAMIC), None)
    if not dynamic:
        return []
    strings = sections[dynamic.link]
    entries = _DYNAMIC_ENTRY.iter_unpack(read(dynamic.offset, min(dynamic.size, _MAX_DYNAMIC_SECTION)))
    names = (read(strings.offset + value, _MAX_LIBRARY_NAME) for tag, value in entries if tag == _DT_NEEDED)
    return [name.partition(b"\0")[0] for name in names]
