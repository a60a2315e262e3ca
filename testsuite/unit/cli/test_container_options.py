"""The container options. testsuite/outside/containers runs them with the real engines."""

import pytest

from batchyard.client.errors import Failure
from batchyard.client.submit.batch import SBATCH_OPTIONS, build_batch_job
from batchyard.client.submit.container import build_container
from batchyard.client.submit.context import SubmitContext
from batchyard.sched.model.container import Container, ContainerMount


def container_of(line, script=b"#!/bin/sh\n", **environ):
    context = SubmitContext([], environ, "/here", "host", 1, 1, 0o022, {}, 0, pytest.fail)
    return build_batch_job([SBATCH_OPTIONS.scan(line.split(), context)], context, lambda: script).spec.container


@pytest.mark.parametrize(
    ("text", "image"),
    [
        ("ubuntu:24.04", "docker://docker.io/ubuntu:24.04"),
        ("pytorch/pytorch", "docker://docker.io/pytorch/pytorch"),
        ("nvcr.io#nvidia/pytorch:25.01-py3", "docker://nvcr.io/nvidia/pytorch:25.01-py3"),
        ("docker://nvcr.io#nvidia/pytorch", "docker://nvcr.io/nvidia/pytorch"),
        ("localhost:5000/a@sha256:0f", "docker://localhost:5000/a@sha256:0f"),
        ("./root", "/here/root"),
        ("images/a.sqsh", "/here/images/a.sqsh"),
    ],
)
def test_the_spellings_of_an_image(text, image):
    assert container_of(f"--container-image={text}").image == image.encode()


def test_a_directive_escapes_the_hash():
    script = b"#!/bin/sh\n#SBATCH --container-image nvcr.io\\#nvidia/cuda\n"
    assert container_of("", script).image == b"docker://nvcr.io/nvidia/cuda"


def test_mounts_add_up():
    mounts = container_of("--container-name=a --container-mounts=.:/a:ro+rprivate,/b --container-mounts=/c:/d/").mounts
    assert mounts == (ContainerMount(b"/here", b"/a", True), ContainerMount(b"/b", b"/b"), ContainerMount(b"/c", b"/d"))


def test_variables_give_defaults_and_can_say_no():
    variables = {"PYXIS_CONTAINER_IMAGE": "/a", "PYXIS_CONTAINER_MOUNT_HOME": "0", "PYXIS_CONTAINER_READONLY": "1"}
    assert container_of("", **variables) == Container(image=b"/a", mount_home=False, writable=False)
    assert container_of("--container-mount-home --container-writable", **variables) == Container(image=b"/a")


def test_a_step_adds_to_its_job_s_container_unless_it_names_its_own():
    of_job = Container(image=b"/a", work_dir=b"/w", mount_home=False)
    assert build_container({"container_work_dir": b"/x"}, of_job) == Container(
        image=b"/a", work_dir=b"/x", mount_home=False
    )
    assert build_container({"container_image": b"/b"}, of_job) == Container(image=b"/b")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--container-imag=a", "unrecognized option"),
        ("--container-image=dockerd://a", "the only scheme is docker://"),
        ("--container-image=me@nvcr.io#a", "takes no USER@"),
        ("--container-image=Ubuntu", "IMAGE"),
        ("--container-name=../a", "a name has"),
        ("--container-name=a --container-mounts=tmpfs:/a", "does not start with /"),
        ("--container-name=a --container-mounts=/a:b", "not an absolute path"),
        ("--container-name=a --container-mounts=/a:/b:noexec", "'noexec' is not supported"),
        ("--container-name=a --container-env=A=1", "only names"),
        ("--container-name=a --container-save=/b", "--container-save is not supported"),
        ("--container-name=a --container-entrypoint", "--container-entrypoint is not supported"),
        ("--container-mounts=/a", "need a --container-image"),
        ("--container=/a --container-image=b", "names an OCI bundle"),
        ("--container-id=a", "needs --container"),
    ],
)
def test_a_mistake_is_named(line, cause):
    with pytest.raises(Failure) as failure:
        container_of(line)
    assert cause in failure.value.lines[0]
