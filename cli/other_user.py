"""sbatch --uid and --gid, by which root submits a job for another user or group.

The daemon that takes a call learns the caller from the kernel. So the command really takes the other identity while it
talks to the cluster, and the job passes the same checks as one of that user's own.
"""

import contextlib
import grp
import os
import pwd
from collections.abc import Iterator

from batchyard.client.errors import Failure
from batchyard.conf.location import named_conf


@contextlib.contextmanager
def acting_as(user: pwd.struct_passwd | None, group: grp.struct_group | None) -> Iterator[None]:
    """Only the effective ids change, and they change back, because a fork server's child runs further commands."""
    option = "--uid" if user else "--gid"
    if os.geteuid() != 0:
        raise Failure(f"{option} only permitted by root user")
    if named_conf() is None:  # the submission could start root's personal cluster with the other identity
        raise Failure(f"{option} needs a shared cluster, and this host has only a personal one")
    own_gid = os.getegid()
    own_groups = os.getgroups()
    default_gid = user.pw_gid if user else own_gid
    gid = group.gr_gid if group else default_gid
    try:
        if user:
            os.initgroups(user.pw_name, user.pw_gid)
        os.setegid(gid)
        if user:
            os.seteuid(user.pw_uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)
