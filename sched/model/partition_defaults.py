"""What a partition adds to a job's request, as the queries show it.

The scheduler does not read this record. It applies the defaults of each partition itself, as they are when it runs.
"""

from msgspec.structs import replace

from batchyard.conf.records import Record
from batchyard.sched.model.resources import Count, ResourceRequest, Size


class PartitionDefaults(Record, frozen=True, cache_hash=True):
    """Those of a job's first partition, when the job was admitted. Only what the request leaves open is set."""

    mem_per_node: Size | None = None
    mem_per_cpu: Size | None = None
    mem_per_gpu: Size | None = None
    cpus_per_gpu: Count = 0
    node_memory: Size = 0  # of the smallest node, which is what a job that takes all the memory can count on
    min_nodes: Count = 0  # set if it takes several nodes to supply the CPUs or the GPUs

    def applied_to(self, request: ResourceRequest) -> ResourceRequest:
        if self.cpus_per_gpu:
            request = replace(request, cpus_per_gpu=self.cpus_per_gpu)
        if names_memory(request) or not names_memory(self):
            return request
        return replace(
            request, mem_per_node=self.mem_per_node, mem_per_cpu=self.mem_per_cpu, mem_per_gpu=self.mem_per_gpu
        )


def names_memory(record: ResourceRequest | PartitionDefaults) -> bool:
    return record.mem_per_node is not None or record.mem_per_cpu is not None or record.mem_per_gpu is not None
