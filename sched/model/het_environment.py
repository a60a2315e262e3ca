"""The variables of a heterogeneous job.

Each component has its own copy of the variables that describe a job, under names that end in _HET_GROUP_ and its
offset. The plain names describe the leader, or within a step the components that the step runs in.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from batchyard.conf.values import hostlist, ranges
from batchyard.sched.model.environment import Variables, allocation_variables, job_variables
from batchyard.sched.model.job import Job

_SUFFIX = "_HET_GROUP_"
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_JOBID")  # under these plain names, every process sees the leader's id
_OF_WHOLE_JOB = frozenset(
    {
        "SLURM_CLUSTER_NAME",
        "SLURM_JOB_GID",
        "SLURM_JOB_GROUP",
        "SLURM_JOB_START_TIME",
        "SLURM_JOB_UID",
        "SLURM_JOB_USER",
        "SLURM_RESTART_COUNT",
        "SLURM_SUBMIT_HOST",
    }
)


def with_het_suffix(variables: Variables, het_offset: int) -> Variables:
    return {f"{name}{_SUFFIX}{het_offset}": value for name, value in variables.items() if name not in _OF_WHOLE_JOB}


def het_variables(components: Sequence[Job], cluster_name: str) -> Variables:
    """The variables of every component. There are none without components."""
    variables = {"SLURM_HET_SIZE": str(len(components))} if components else {}
    for het_offset, job in enumerate(components):
        variables |= with_het_suffix(job_variables(job, cluster_name) | allocation_variables(job), het_offset)
    return variables


def as_seen_by_component(environ: Mapping[str, str], het_offset: int) -> Variables:
    """With this component's values under the plain names, so that a step in it inherits its options and no other's."""
    plain_names = {name.partition(_SUFFIX)[0] for name in environ if _SUFFIX in name}
    variables = dict(environ)
    for name in plain_names.difference(_JOB_IDS):
        variables.pop(name, None)
        if own_value := environ.get(f"{name}{_SUFFIX}{het_offset}"):
            variables[name] = own_value
    return variables


def combined_variables(components: Sequence[Job]) -> Variables:
    """For a step in these components of a heterogeneous job. MPI libraries must see them as a single job."""
    cpus_by_node: Counter[str] = Counter()
    for job in components:
        for allocated in job.placement:
            cpus_by_node[allocated.node] += allocated.cpu_count
    nodes = hostlist.compress(list(cpus_by_node))
    return {
        **dict.fromkeys(_JOB_IDS, str(components[0].het_id)),
        "SLURM_JOB_NODELIST": nodes,
        "SLURM_NODELIST": nodes,
        "SLURM_JOB_NUM_NODES": str(len(cpus_by_node)),
        "SLURM_JOB_NODES": str(len(cpus_by_node)),
        "SLURM_JOB_CPUS_PER_NODE": ranges.format_repeats(cpus_by_node.values()),
    }
