"""What libpmix is told of a step. The keys are those of the PMIx standard.

To PMIx, each entry of the step's layout is a node, since each has a server of its own. Where two components of a
heterogeneous step share a real node, their ranks therefore talk as if they were on different ones.
"""

from collections.abc import Iterator

from batchyard.daemon.slurmstepd.pmix.handshake import PmixRequest
from batchyard.daemon.slurmstepd.pmix.library import PmixDataType, PmixInfo, PmixLibrary
from batchyard.sched.model.step import StepLayout


def host_names(layout: StepLayout) -> list[str]:
    """A distinct name for each entry."""
    names: dict[str, None] = {}
    for entry, node in enumerate(layout.nodes):
        names[f"het{entry}-{node}" if node in names else node] = None
    return list(names)


def server_data(request: PmixRequest) -> Iterator[PmixInfo]:
    yield PmixInfo("pmix.srvr.tmpdir", PmixDataType.STRING, request.directory)
    yield PmixInfo("pmix.sys.tmpdir", PmixDataType.STRING, request.directory)
    yield PmixInfo("pmix.hname", PmixDataType.STRING, host_names(request.layout)[request.entry])


def job_data(request: PmixRequest, library: PmixLibrary) -> Iterator[PmixInfo]:
    layout = request.layout
    hosts = host_names(layout)
    own_ranks = layout.ranks[request.entry]
    yield PmixInfo("pmix.jobid", PmixDataType.STRING, request.namespace)
    yield PmixInfo("pmix.spawned", PmixDataType.BOOL, False)
    for key in ("pmix.univ.size", "pmix.job.size", "pmix.max.size"):
        yield PmixInfo(key, PmixDataType.UINT32, layout.ntasks)
    yield PmixInfo("pmix.job.napps", PmixDataType.UINT32, 1)
    yield PmixInfo("pmix.nmap", PmixDataType.REGEX, library.node_map(",".join(hosts)))
    yield PmixInfo("pmix.pmap", PmixDataType.REGEX, library.proc_map(";".join(map(_comma_separated, layout.ranks))))

    yield PmixInfo("pmix.tmpdir", PmixDataType.STRING, request.directory)
    yield PmixInfo("pmix.nsdir", PmixDataType.STRING, request.directory)
    yield PmixInfo("pmix.tdir.rmclean", PmixDataType.BOOL, True)  # the supervisor removes it
    yield PmixInfo("pmix.local.size", PmixDataType.UINT32, len(own_ranks))
    yield PmixInfo("pmix.node.size", PmixDataType.UINT32, len(own_ranks))
    yield PmixInfo("pmix.lpeers", PmixDataType.STRING, _comma_separated(own_ranks))
    yield PmixInfo("pmix.lldr", PmixDataType.PROC_RANK, min(own_ranks))

    for entry, ranks in enumerate(layout.ranks):
        for local_rank, rank in enumerate(ranks):
            yield PmixInfo("pmix.pdata", PmixDataType.DATA_ARRAY, _rank_data(rank, local_rank, entry, hosts[entry]))


def _rank_data(rank: int, local_rank: int, entry: int, host: str) -> list[PmixInfo]:
    return [
        PmixInfo("pmix.rank", PmixDataType.PROC_RANK, rank),  # which must be the first
        PmixInfo("pmix.grank", PmixDataType.PROC_RANK, rank),
        PmixInfo("pmix.apprank", PmixDataType.PROC_RANK, rank),
        PmixInfo("pmix.appnum", PmixDataType.UINT32, 0),
        PmixInfo("pmix.lrank", PmixDataType.UINT16, local_rank),
        PmixInfo("pmix.nrank", PmixDataType.UINT16, local_rank),
        PmixInfo("pmix.nodeid", PmixDataType.UINT32, entry),
        PmixInfo("pmix.hname", PmixDataType.STRING, host),
    ]


def _comma_separated(ranks: tuple[int, ...]) -> str:
    return ",".join(map(str, ranks))
