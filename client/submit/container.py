"""The container options, Slurm's and pyxis's: their parsers, and the Container that they make together.

An option sets the field `container_NAME`, where NAME is a field of Container.
"""

import os
import re

from msgspec.structs import replace

from batchyard.client import values
from batchyard.client.errors import Failure
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.parsers import RecordFields
from batchyard.sched.model.container import REGISTRY_SCHEME, Container, ContainerMount

_FIELD_PREFIX = "container_"
_BUNDLE_FIELDS = {"bundle", "id"}
_DEFAULT_REGISTRY = "docker.io"
_IMAGE_FILE_SUFFIXES = (".sif", ".sqsh", ".squashfs", ".tar")
_REFERENCE = r"[\w.:\[\]-]+/[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?"
# The flags that ask for what every mount gets anyway.
_DEFAULT_MOUNT_FLAGS = ("rw", "bind", "rbind", "private", "rprivate", "x-create=auto", "x-create=dir", "x-create=file")


def parse_bundle(text: str, context: SubmitContext) -> bytes:
    return os.fsencode(context.absolute_path(text)) if text else b""


def parse_image(text: str, context: SubmitContext) -> bytes:
    """A path, or `[docker://][REGISTRY#]IMAGE[:TAG]`. A slash may stand for the #."""
    if not text:
        return b""
    reference = text.removeprefix(REGISTRY_SCHEME.decode())
    if "://" in reference:
        raise ValueError("the only scheme is docker://; save any other image to a file, and give its path")
    if reference == text and (text.startswith(("/", ".")) or text.endswith(_IMAGE_FILE_SUFFIXES)):
        return os.fsencode(context.absolute_path(text))

    registry, separator, name = reference.partition("#")
    if separator and "@" in registry:
        raise ValueError("it takes no USER@; log in to the registry with Apptainer or Podman instead")
    if not separator:
        registry, slash, name = reference.partition("/")
        is_host = "." in registry or ":" in registry or registry == "localhost"
        if not (slash and is_host):
            registry = _DEFAULT_REGISTRY
            name = reference
    if not re.fullmatch(_REFERENCE, f"{registry}/{name}", re.ASCII):
        raise ValueError("it takes [REGISTRY#]IMAGE[:TAG], or a path that starts with / or ./")
    return REGISTRY_SCHEME + f"{registry}/{name}".encode()


def parse_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,127}", text, re.ASCII):
        raise ValueError("a name has up to 128 letters, digits, dots, dashes and underscores")
    return text


def parse_work_dir(text: str) -> bytes:
    if not text.startswith("/"):
        raise ValueError("it takes an absolute path in the container")
    return os.fsencode(text)


def parse_variable_names(text: str) -> tuple[str, ...]:
    if "=" in text:
        raise ValueError("it takes only names; give a value with --export=ALL,NAME=VALUE")
    return values.parse_list(text)


def parse_mounts(text: str, context: SubmitContext) -> tuple[ContainerMount, ...]:
    """A list of `SOURCE[:TARGET[:FLAG+FLAG]]`."""
    return tuple(_parse_mount(item, context) for item in text.split(",") if item)


def _parse_mount(text: str, context: SubmitContext) -> ContainerMount:
    source, _, rest = text.partition(":")
    target, _, flag_text = rest.partition(":")
    if not source.startswith(("/", ".")):
        raise ValueError(f"the source {source!r} does not start with / or ./")
    source = context.absolute_path(source)
    target = os.path.normpath(target or source)
    if not target.startswith("/") or not target.strip("/"):
        raise ValueError(f"the target {target!r} is not an absolute path beneath /")
    flags = flag_text.split("+") if flag_text else []
    for flag in flags:
        if flag != "ro" and flag not in _DEFAULT_MOUNT_FLAGS:
            raise ValueError(f"the flag {flag!r} is not supported; ro and rw are")
    return ContainerMount(os.fsencode(source), os.fsencode(target), read_only="ro" in flags)


def build_container(fields: RecordFields, inherited: Container | None = None) -> Container | None:
    """A step that names no container of its own gets the `inherited` one, with its other options on top."""
    given = {name.removeprefix(_FIELD_PREFIX): fields[name] for name in fields if name.startswith(_FIELD_PREFIX)}
    if given.keys() & {"bundle", "image", "name"}:
        inherited = None
    container = replace(inherited or Container(), **given)

    if container.bundle:
        if given.keys() - _BUNDLE_FIELDS:
            raise Failure("--container names an OCI bundle, which takes no --container-image, nor any of its options")
        return container
    if container.id:
        raise Failure("--container-id needs --container")
    if container.image or container.name:
        return container
    if container.mounts or container.work_dir or container.job_variables or container.engine:
        raise Failure("the container's options need a --container-image or a --container-name")
    return None
