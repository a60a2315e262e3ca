"""The variables that lead a task to the other MPI ranks of its step. No other step or job may inherit them."""

from collections.abc import Mapping

PMIX_DIRECTORY_PREFIX = "/dev/shm/batchyard-pmix-"  # a PMIx server's directory, which ends with its step

_PREFIXES = (
    "PMI_FD",
    "PMI_JOBID",
    "PMI_RANK",
    "PMI_SIZE",
    "PMIX_BFROP_BUFFER_TYPE",
    "PMIX_GDS_MODULE",
    "PMIX_HOSTNAME",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMIX_SECURITY_MODE",
    "PMIX_SERVER_URI",
    "PMIX_VERSION",
)


def without_mpi_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The user's own settings stay, such as PMI_DEBUG and PMIX_MCA_psec."""
    return {
        name: value
        for name, value in environ.items()
        if not name.startswith(_PREFIXES) and not value.startswith(PMIX_DIRECTORY_PREFIX)
    }
