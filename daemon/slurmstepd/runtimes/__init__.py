"""Where a step's tasks run. The supervisor knows a runtime only as a TaskRuntime.

    base            The TaskRuntime protocol: prepare, start, wrap, stop, clean up.
    host            Tasks run directly on the node, confined as cgroup.conf says.
    container       Tasks enter a container, which a shim runs for them.
    shim_messages   What the supervisor and the shim tell each other.

The rest runs in the shim, as the job's user:

    shim            The program. It starts the container, keeps it up, and removes it.
    engine          The ContainerEngine protocol, and running an engine's commands.
    image_engine    What the two engines for images share: the cache, named containers and mounts.
    apptainer       Images, with Apptainer.
    podman          Images, with Podman.
    oci             Bundles, with the commands of oci.conf.
    in_snapshot     The mounts and working directory of a job that runs from a snapshot.
    pause           The process whose namespaces the tasks enter.
    storage         A user's images, named containers and scratch directories on a node.
    nvidia_driver   The files of NVIDIA's driver that an image needs from the node.
"""
