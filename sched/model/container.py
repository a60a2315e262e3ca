"""The record of the container in which a job's script or a step's tasks run."""

from batchyard.conf.records import Record

APPTAINER = "apptainer"
PODMAN = "podman"
ENGINES = (APPTAINER, PODMAN)  # a node that has both takes the first
REGISTRY_SCHEME = b"docker://"


class ContainerMount(Record, frozen=True):
    source: bytes  # on the node
    target: bytes  # in the container
    read_only: bool = False


class Container(Record, frozen=True):
    """Either an OCI bundle, as Slurm's --container names one, or an image or a name, as in pyxis's options."""

    bundle: bytes = b""
    id: str = ""  # of a bundle's container; it is only recorded, and passed on as a variable

    image: bytes = b""  # an absolute path, or docker://REGISTRY/NAME[:TAG]
    name: str = ""  # under which the node keeps the container's files for later steps
    engine: str = ""  # one of ENGINES, or empty for whichever the node has
    mounts: tuple[ContainerMount, ...] = ()
    work_dir: bytes = b""
    job_variables: tuple[str, ...] = ()  # the names of those whose value in the job beats the image's
    mount_home: bool = True
    remap_root: bool = False
    writable: bool = True
