"""Starts the receivers of sbcast and srun --bcast (broadcast_receiver.py), each as its job's user.

A receiver is no step, and runs outside its job's limits. So it gets none of the user's variables, with which it could
be made to run anything, and a user has only so many at once.
"""

import os
import sys
import threading
from collections import defaultdict
from math import inf

import msgspec

from batchyard.daemon.common import programs
from batchyard.daemon.common.process import log
from batchyard.daemon.common.summarizer import can_act_as
from batchyard.sched.model.broadcast import ReceiveBroadcast

_PROGRAM = (sys.executable, "-I", "-m", "batchyard.daemon.slurmd.broadcast_receiver")
_MAX_RECEIVERS_PER_USER = 256


class BroadcastReceivers:
    def __init__(self, node: str) -> None:
        self._node = node
        self._slots = defaultdict[int, threading.Semaphore](lambda: threading.Semaphore(_MAX_RECEIVERS_PER_USER))

    def start(self, command: ReceiveBroadcast) -> None:
        """A failure is only logged. The command finds out when its timeout has passed."""
        user = command.user
        slots = self._slots[user.uid]
        if not can_act_as(user.uid):
            log.error("sbcast: slurmd is not run by root, so it cannot act as %s", user.name)
        elif not slots.acquire(blocking=False):
            log.error("sbcast: %s has %d broadcasts to this node already", user.name, _MAX_RECEIVERS_PER_USER)
        else:
            threading.Thread(target=self._run, args=(command, slots), daemon=True).start()

    def _run(self, command: ReceiveBroadcast, slots: threading.Semaphore) -> None:
        request = msgspec.json.encode(command).decode()
        try:
            programs.run((*_PROGRAM, self._node), {}, inf, request, command.user if os.getuid() == 0 else None)
        except programs.ProgramError as error:
            log.error("sbcast: %r", error.last_errors or str(error))
        finally:
            slots.release()
