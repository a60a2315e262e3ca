"""What libpmix is told of a step. The keys are those of the PMIx standard.

To PMIx, each entry of the step's layout is a node, since each has a server of its own. Where two components of a
heterogeneous step share a real node, their ranks therefore talk as if they were on different ones.
"""

from collections.abc import Iterator

from batchyard.daemon.slurmstepd.pmix.handshake import PmixRequest
from batchyard.daemon.slurmstepd.pmix.library import DataType, Info, PmixLibrary
from batchyard.sched.model.step import StepLayout


def host_names(layout: StepLayout) -> list[str]:
    """A distinct name for each entry."""
    names: dict[str, None] = {}
    for entry, node in enumerate(layout.nodes):
        names[f"het{entry}-{node}" if node in names else node] = None
    return list(names)


def server_data(request: PmixRequest) -> Iterator[Info]:
    yield Info("pmix.srvr.tmpdir", DataType.STRING, request.directory)
    yield Info("pmix.sys.tmpdir", DataType.STRING, request.directory)
    yield Info("pmix.hname", DataType.STRING, host_names(request.layout)[request.entry])


def job_data(request: PmixRequest, library: PmixLibrary) -> Iterator[Info]:
    layout = request.layout
    hosts = host_names(layout)
    own_ranks = layout.ranks[request.entry]
    yield Info("pmix.jobid", DataType.STRING, request.namespace)
    yield Info("pmix.spawned", DataType.BOOL, False)
    for key in ("pmix.univ.size", "pmix.job.size", "pmix.max.size"):
        yield Info(key, DataType.UINT32, layout.ntasks)
    yield Info("pmix.job.napps", DataType.UINT32, 1)
    yield Info("pmix.nmap", DataType.REGEX, library.node_map(",".join(hosts)))
    yield Info("pmix.pmap", DataType.REGEX, library.proc_map(";".join(map(_comma_separated, layout.ranks))))

    yield Info("pmix.tmpdir", DataType.STRING, request.directory)
    yield Info("pmix.nsdir", DataType.STRING, request.directory)
    yield Info("pmix.tdir.rmclean", DataType.BOOL, True)  # the supervisor removes it
    yield Info("pmix.local.size", DataType.UINT32, len(own_ranks))
    yield Info("pmix.node.size", DataType.UINT32, len(own_ranks))
    yield Info("pmix.lpeers", DataType.STRING, _comma_separated(own_ranks))
    yield Info("pmix.lldr", DataType.PROC_RANK, min(own_ranks))

    for entry, ranks in enumerate(layout.ranks):
        for local_rank, rank in enumerate(ranks):
            yield Info("pmix.pdata", DataType.DATA_ARRAY, _rank_data(rank, local_rank, entry, hosts[entry]))


def _rank_data(rank: int, local_rank: int, entry: int, host: str) -> list[Info]:
    return [
        Info("pmix.rank", DataType.PROC_RANK, rank),  # which must be the first
        Info("pmix.grank", DataType.PROC_RANK, rank),
        Info("pmix.apprank", DataType.PROC_RANK, rank),
        Info("pmix.appnum", DataType.UINT32, 0),
        Info("pmix.lrank", DataType.UINT16, local_rank),
        Info("pmix.nrank", DataType.UINT16, local_rank),
        Info("pmix.nodeid", DataType.UINT32, entry),
        Info("pmix.hname", DataType.STRING, host),
    ]


def _comma_separated(ranks: tuple[int, ...]) -> str:
    return ",".join(map(str, ranks))
