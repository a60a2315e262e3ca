"""The explanation of a user namespace that the kernel refuses."""

import os
import sys

import pytest

from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.containment import probe
from batchyard.daemon.slurmstepd.containment.cgroups import DEVICES
from batchyard.daemon.slurmstepd.containment.devices import MASKS
from batchyard.daemon.slurmstepd.context import NodeContext


def refuse(_):
    raise OSError("/proc/self/setgroups: Permission denied")


@pytest.mark.parametrize("restricted", [True, False])
def test_apparmor_is_named_only_where_it_restricts_user_namespaces(monkeypatch, tmp_path, restricted):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text(f"{int(restricted)}\n")
    monkeypatch.setattr(linux, "_SYSCTLS", str(tmp_path))
    monkeypatch.setattr(probe, "_run_trial", refuse)
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    with pytest.raises(OSError, match="masks: /proc/self/setgroups: Permission denied") as failure:
        probe.first_working_method(NodeContext("", None, ""), DEVICES, [MASKS])
    assert (f"give {os.path.realpath(sys.executable)} an AppArmor profile" in str(failure.value)) == restricted
