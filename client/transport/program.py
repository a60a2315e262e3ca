"""What a step runs, and how: its Program."""

from batchyard.conf.records import Record


class StreamRoute(Record, frozen=True):
    """Where one of a task's three streams goes. With neither a path nor srun, it is /dev/null."""

    srun: bool = False
    task: int | None = None  # only this task's is connected to srun
    path: bytes = b""  # a pattern, opened on the node


class TunnelAddress(Record, frozen=True):
    """How another host reaches an srun, with keys that were made for this step alone."""

    address: str  # or the controller's name, which each node resolves for itself
    port: int
    server_key: bytes
    client_key: bytes
    client_secret: bytes


class SrunAddress(Record, frozen=True):
    """How a supervisor reaches the srun of its step."""

    host_id: str  # a supervisor with the same id uses the local socket, and any other the tunnel
    number: int  # of srun's local socket
    token: bytes  # the supervisor shows it to srun
    tunnel: TunnelAddress | None = None


class X11Display(Record, frozen=True):
    """The display of an srun that has --x11."""

    nodes: str  # those of the job that get it: all, first or last
    name: str  # as DISPLAY has it on srun's host
    screen: int
    cookie: bytes
    tunnel: TunnelAddress | None = None  # leads to the X server from other hosts


class Program(Record, frozen=True):
    """The part of a submission that only the nodes need. The controller stores it as a blob, and never decodes it."""

    argv: tuple[bytes, ...] = ()  # of a batch job, the script's arguments
    argv_by_task: tuple[tuple[bytes, ...], ...] = ()  # --multi-prog
    search_path: bytes = b""  # where the environment has no PATH
    work_dir: bytes = b""
    umask: int = 0o022
    limits: dict[str, int] = {}  # soft, by the lower-case name of the resource
    propagate: tuple[str, ...] = ()  # which of them; empty leaves it to the conf
    login_environment: bool = False
    keep_counts: bool = False  # --preserve-env
    srun: SrunAddress | None = None
    stdin: StreamRoute = StreamRoute()
    stdout: StreamRoute = StreamRoute()
    stderr: StreamRoute = StreamRoute()
    append: bool = False
    label: bool = False
    unbuffered: bool = False
    terminal: tuple[int, int] | None = None  # rows and columns, for --pty
    pmi: bool = False
    pmix: str = ""  # "pmix", or "pmix_vN" to insist on that version of libpmix
    mem_bind: str = ""
    oom_kill_step: bool | None = None  # None leaves it to TaskPluginParam
    bcast_path: bytes = b""  # of --bcast: the file to run instead of argv[0], or its directory if that ends in a slash
    bcast_has_libraries: bool = False  # they are in a directory beside that file
    cpu_bind: str = ""
    kill_on_bad_exit: bool = False  # the supervisors apply it to a step that has no srun
    wait_for_children: bool = False
    slurmd_debug: str = ""  # the level up to which the supervisors' log goes to the step's stderr
    x11: X11Display | None = None
    sample_interval: int | None = None  # --acctg-freq; None takes the job's
    task_prolog: bytes = b""
    task_epilog: bytes = b""
    job_variables: dict[str, str] = {}  # in a heterogeneous job, these replace those of the step's own component
