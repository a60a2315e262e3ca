"""What an installed command starts with. It hands the command to a warm process if it may, and else runs it here.

Every import here is paid by every command, so it uses the C modules beneath `socket` and `signal`.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys

from batchyard.conf.location import find_conf, forkserver_address

READY, ACCEPTED = b"?", b"+"
_PATIENCE = 2  # seconds; a warm process that is silent for longer has been stopped
FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTSTP")


def main() -> int:
    try:
        return _launch()
    except KeyboardInterrupt:
        return _die_of(_signal.SIGINT)


def _die_of(number: int) -> int:
    """A shell leaves a loop on Ctrl-C only if the command died of it."""
    _signal.signal(number, _signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number


def _launch() -> int:
    program = os.path.basename(sys.argv[0])
    if program not in ("batchyard", "salloc") and os.environ.get("BATCHYARD_ACCELERATE") != "0":
        conf = find_conf()
        for uid in dict.fromkeys((os.geteuid(), 0)):
            if (status := _delegate(forkserver_address(conf, uid), uid)) is not None:
                return status
    if sys.flags.no_site:
        import site

        site.main()
    from batchyard.cli.entry import run

    return run(program, sys.argv[1:])


def _delegate(address: str, uid: int) -> int | None:
    """The command's exit status, or None if nothing has been done."""
    sock = _socket.socket(_socket.AF_UNIX)
    try:
        sock.settimeout(_PATIENCE)
        sock.connect(address)
        if sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[4:8] != uid.to_bytes(4, sys.byteorder):
            return None
        os.umask(umask := os.umask(0))
        request = marshal.dumps((__file__, list(map(os.fsencode, sys.argv)), dict(os.environb), umask))
        # Streams that were sent to a stopped process would stay open, and their reader would wait for ever.
        if sock.recv(1) != READY:
            return None
        sock.settimeout(None)
        folder = os.open(".", os.O_PATH)
        try:
            fds = b"".join([fd.to_bytes(4, sys.byteorder) for fd in (0, 1, 2, folder)])
            if sock.fileno() < 3:  # one of the three is closed
                return None
            sock.sendmsg([len(request).to_bytes(4)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
        finally:
            os.close(folder)
        sock.sendall(request)
        answer = sock.recv(5, _socket.MSG_WAITALL)
        return _follow(sock, int.from_bytes(answer[1:])) if answer[:1] == ACCEPTED else None
    except OSError:
        return None
    finally:
        sock.close()


def _follow(sock: _socket.socket, pid: int) -> int:
    received = []

    def forward(number: int, _: object) -> None:
        try:
            if number == _signal.SIGTSTP:
                os.kill(pid, _signal.SIGSTOP)
                os.kill(os.getpid(), _signal.SIGSTOP)
            else:
                received.append(number)
            os.kill(pid, _signal.SIGCONT if number == _signal.SIGTSTP else number)
        except ProcessLookupError:
            pass

    for name in FORWARDED:
        if _signal.getsignal(getattr(_signal, name)) != _signal.SIG_IGN or name != "SIGHUP":
            _signal.signal(getattr(_signal, name), forward)
    try:
        status = sock.recv(1)
    except OSError:
        status = b""
    if status:
        os._exit(status[0])  # skips the interpreter's clean-up
    if received:
        return _die_of(received[-1])
    os.write(2, f"{os.path.basename(sys.argv[0])}: error: the process that ran this command was killed\n".encode())
    return 128 + int(_signal.SIGKILL)
