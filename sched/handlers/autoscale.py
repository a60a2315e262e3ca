"""The RPCs of the autoscaler: those of `batchyard scale`, and the wind-down before `batchyard down`."""

import re

from msgspec.structs import replace

from batchyard.conf.records import NodeType
from batchyard.sched.autoscale.autoscaler import count_nodes, decide_in_slices
from batchyard.sched.lifecycle import node_power
from batchyard.sched.model.bitmaps import NodeBitmap, union
from batchyard.sched.model.elastic import (
    NodeTypeStatus,
    RequestCapacity,
    ResourceBundle,
    ScalingStatus,
    ShowScaling,
    StandingRequest,
    UnmetDemand,
    WindDown,
)
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.node import PowerRequest, PowerState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Refused
from batchyard.sched.policy import partitions
from batchyard.sched.policy.admission import check_request
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, batches

_MAX_BUNDLES = 100
_MAX_UNMET_SHOWN = 20


def request_capacity(cluster: ClusterState, event: RpcReceived, rpc: RequestCapacity) -> Done:
    cluster.auth.require_operator(event.caller)
    if rpc.bundles and not cluster.config.node_types:
        raise Refused("Invalid argument", "slurm.conf has no NodeType line, so nothing could be launched")
    bundles = tuple(_validated_bundle(cluster, bundle) for bundle in rpc.bundles if bundle.count)
    if rpc.add:
        bundles = cluster.autoscaler.standing_request.bundles + bundles
    if len(bundles) > _MAX_BUNDLES:
        raise Refused("Invalid argument", f"the standing request has at most {_MAX_BUNDLES} parts")
    cluster.autoscaler.standing_request = StandingRequest(bundles)
    cluster.autoscaler.decision_requested = True
    cluster.effects.save_entry(cluster.autoscaler.standing_request, deleted=not bundles)
    return Done()


def _validated_bundle(cluster: ClusterState, bundle: ResourceBundle) -> ResourceBundle:
    memory = bundle.request.mem_per_node or 1  # with no size it would take all of a node's memory, as a job does
    request = replace(bundle.request, min_nodes=1, max_nodes=1, mem_per_node=memory)
    spec = JobSpec(request=request, partitions=(bundle.partition,) if bundle.partition else ())
    check_request(cluster, spec)
    partition = partitions.requested_partitions(cluster, spec, spec.partitions)[0]
    return ResourceBundle(request, bundle.count, partition.name)


def wind_down(cluster: ClusterState, event: RpcReceived, _rpc: WindDown) -> Done:
    cluster.auth.require_administrator(event.caller)
    cluster.autoscaler.winding_down = True
    cluster.autoscaler.decision_requested = True
    for node in cluster.node_table.launched_nodes():
        if node.power is not PowerState.STOPPING:
            node_power.request_power(cluster, node, PowerRequest.FORCE)
    return Done()


def show_scaling(cluster: ClusterState, event: RpcReceived, _rpc: ShowScaling) -> Work[ScalingStatus]:
    """Makes a decision as the autoscaler would, and does not act on it."""
    if cluster.auth.hides("nodes", event.caller):
        raise Refused(ACCESS_DENIED, "PrivateData hides the nodes")
    unmatched_jobs: list[int] = []
    for jobs in batches(cluster.jobs.values()):
        unmatched_jobs += [job.id for job in jobs if job.reason == PendingReason.NO_MATCHING_NODES]
        yield
    decision = yield from decide_in_slices(cluster)

    unmet = _unmet_to_show(decision.unmet, unmatched_jobs)
    log = list(cluster.autoscaler.log)
    if cluster.auth.hides("jobs", event.caller):
        unmet = [replace(each, what=_without_job_ids(each.what)) for each in unmet]
        log = [(time, _without_job_ids(text)) for time, text in log]
    wanted_nodes = cluster.node_table.with_jobs() | decision.needed_nodes
    wanted_nodes |= union(launch.nodes for launch in decision.launches)
    return ScalingStatus(
        types=[_type_status(cluster, each, wanted_nodes) for each in cluster.autoscaler.node_types.values()],
        max_elastic_nodes=cluster.settings.max_elastic_nodes,
        standing=cluster.autoscaler.standing_request.bundles,
        unmet=unmet,
        decisions=log,
    )


def _unmet_to_show(of_decision: list[UnmetDemand], unmatched_jobs: list[int]) -> list[UnmetDemand]:
    unmet = list(of_decision)
    for job_id in unmatched_jobs[:_MAX_UNMET_SHOWN]:
        unmet.append(UnmetDemand(f"job {job_id}", "no node type has the labels that it selects"))
    not_shown = len(of_decision) + len(unmatched_jobs) - _MAX_UNMET_SHOWN
    if not_shown > 0:
        unmet[_MAX_UNMET_SHOWN:] = [UnmetDemand(f"{not_shown} more", "not shown")]
    return unmet


def _without_job_ids(text: str) -> str:
    return re.sub(r"job \d+", "a job", text)


def _type_status(cluster: ClusterState, node_type: NodeType, wanted_nodes: NodeBitmap) -> NodeTypeStatus:
    name = node_type.name
    backoff = cluster.autoscaler.backoff_of(name)
    return NodeTypeStatus(
        name=name,
        provider=node_type.launch_template.provider,
        min_nodes=node_type.min_nodes,
        max_nodes=node_type.max_nodes,
        running=count_nodes(cluster, name, PowerState.ON),
        starting=count_nodes(cluster, name, PowerState.STARTING),
        leaving=count_nodes(cluster, name, PowerState.STOPPING),
        wanted=max(node_type.min_nodes, (cluster.node_table.of_type[name] & wanted_nodes).bit_count()),
        retry_time=backoff.until if backoff.until > cluster.now else 0,
        failure=backoff.cause,
    )
