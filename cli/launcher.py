"""What an installed command starts with. It hands the command to the fork server if it may, and else runs it here.

The fork server (forkserver/) has already imported the commands, so it saves most of a command's time. The exchange is:

1. A child of the server sends READY.
2. The launcher sends the request's length, with the descriptors of its three streams and its working directory, and
   then the request: its installation, arguments, environment and umask.
3. The child sends ACCEPTED and its pid. Up to here either side may close instead, and the launcher runs the command.
4. The launcher forwards its signals to that pid, until the child sends the exit status.

Every import here is paid by every command, so this module uses the C modules beneath `socket` and `signal`.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import sys

from batchyard.conf.location import find_conf, forkserver_address

READY = b"?"
ACCEPTED = b"+"
FORWARDED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTSTP")
# These use the terminal, or start processes that must descend from the user's own.
NEVER_DELEGATED = ("batchyard", "salloc", "sattach", "sbcast")

_READY_TIMEOUT = 2  # seconds; a fork server that is silent for longer has been stopped
_GC_THRESHOLD = 50_000  # new objects between two collections


def main() -> int:
    try:
        return _launch()
    except KeyboardInterrupt:
        return _die_of_signal(_signal.SIGINT)


def _die_of_signal(number: int) -> int:
    """A shell leaves a loop on Ctrl-C only if the command died of it."""
    _signal.signal(number, _signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number


def _launch() -> int:
    program = os.path.basename(sys.argv[0])
    if any(word.startswith("--notify") for word in sys.argv):
        from batchyard.cli.command_line import hide_notify_urls

        hide_notify_urls()
    if program not in NEVER_DELEGATED and os.environ.get("BATCHYARD_ACCELERATE") != "0":
        conf = find_conf()
        for server_uid in dict.fromkeys((os.geteuid(), 0)):  # the user's own fork server, and then root's
            status = _run_in_fork_server(forkserver_address(conf, server_uid), server_uid)
            if status is not None:
                return status
    if sys.flags.no_site:  # the launcher was started without `site`, to save its time
        import site

        site.main()
    return _run_here(program)


def _run_here(program: str) -> int:
    """Collecting garbage during the imports, and again at the exit, would take a fifth of a short command's time."""
    gc.set_threshold(_GC_THRESHOLD)
    from batchyard.cli.entry import run

    status = run(program, sys.argv[1:])
    gc.freeze()
    return status


def _run_in_fork_server(address: str, server_uid: int) -> int | None:
    """The command's exit status, or None if nothing has been done."""
    sock = _socket.socket(_socket.AF_UNIX)
    try:
        sock.settimeout(_READY_TIMEOUT)
        sock.connect(address)
        if _peer_uid(sock) != server_uid:
            return None
        request = _encode_request()
        # Streams that were sent to a stopped process would stay open, and their reader would wait for ever.
        if sock.recv(1) != READY:
            return None
        sock.settimeout(None)
        if sock.fileno() < 3:  # one of the three streams is closed, so it cannot be sent
            return None
        _send_request(sock, request)
        answer = sock.recv(len(ACCEPTED) + 4, _socket.MSG_WAITALL)
        if not answer.startswith(ACCEPTED):
            return None
        return _wait_for_child(sock, pid=int.from_bytes(answer[len(ACCEPTED) :]))
    except OSError:
        return None
    finally:
        sock.close()


def _peer_uid(sock: _socket.socket) -> int:
    _pid, uid, _gid = memoryview(sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    return uid


def _encode_request() -> bytes:
    umask = os.umask(0)  # the only way to read it is to set it
    os.umask(umask)
    return marshal.dumps((__file__, list(map(os.fsencode, sys.argv)), dict(os.environb), umask))


def _send_request(sock: _socket.socket, request: bytes) -> None:
    directory = os.open(".", os.O_PATH)
    try:
        fds = b"".join([fd.to_bytes(4, sys.byteorder) for fd in (0, 1, 2, directory)])
        sock.sendmsg([len(request).to_bytes(4)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
    finally:
        os.close(directory)
    sock.sendall(request)


def _wait_for_child(sock: _socket.socket, pid: int) -> int:
    """Forward signals to the process that runs the command, and end as that does."""
    forwarded = []

    def forward(number: int, _frame: object) -> None:
        try:
            if number == _signal.SIGTSTP:
                os.kill(pid, _signal.SIGSTOP)
                os.kill(os.getpid(), _signal.SIGSTOP)  # returns when the shell continues the launcher
                os.kill(pid, _signal.SIGCONT)
            else:
                forwarded.append(number)
                os.kill(pid, number)
        except ProcessLookupError:
            pass

    for name in FORWARDED_SIGNALS:
        number = getattr(_signal, name)
        is_under_nohup = name == "SIGHUP" and _signal.getsignal(number) == _signal.SIG_IGN
        if not is_under_nohup:
            _signal.signal(number, forward)
    try:
        status = sock.recv(1)
    except OSError:
        status = b""
    if status:
        os._exit(status[0])  # skips the interpreter's clean-up
    if forwarded:
        return _die_of_signal(forwarded[-1])
    os.write(2, f"{os.path.basename(sys.argv[0])}: error: the process that ran this command was killed\n".encode())
    return 128 + int(_signal.SIGKILL)
