"""Terse builders of the records that the commands show."""

from batchyard.conf.records import Device, Hardware, NodeConf
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.job import Identity, Job, JobSpec, JobState
from batchyard.sched.model.node import NodeFacts, NodeInfo, NodeStatus
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, Resources
from batchyard.sched.model.step import Step, StepSpec
from batchyard.sched.model.usage import merge_usage, task_usage

NOW = 1_800_000_000.0
OWNER = Identity(1000, 100, name="ada", group_names=("lab",))
ALLOCATION = NodeAllocation("n1", 2, Resources(Bits(0b11), 2048), (GresAllocation("gpu", "a100", 1, (3,)),))
USAGE = merge_usage(
    task_usage("n1", 0, {"cpu": 1500, "rss": 3 << 20, "read": 10}),
    task_usage("n1", 1, {"cpu": 500, "rss": 1 << 20, "read": 0}),
)


def job(id, name="fit", spec=None, **fields):
    spec = JobSpec(name=name, partitions=("main",), work_dir=b"/w", stdout=b"slurm-%j.out", **(spec or {}))
    return Job(id, spec, OWNER, NOW - 100, **{"eligible_time": NOW - 100, **fields})


def started(id, **fields):
    return job(
        id,
        **{
            "state": JobState.RUNNING,
            "start_time": NOW - 65,
            "partition": "main",
            "placement": (ALLOCATION,),
            **fields,
        },
    )


def step(job_id, id, **fields):
    return Step(job_id, 0, id, StepSpec(name="python"), (ALLOCATION,), NOW - 60, **fields)


def node(name, *state, cpus=8, reason="", **fields):
    hardware = Hardware(cpus=cpus, memory=16000, devices=(Device("gpu", "a100", 0), Device("gpu", "a100", 1)))
    conf = NodeConf(name, name, name, hardware=hardware, gres="gpu:a100:2")
    status = NodeStatus(reason=reason, reason_time=NOW)
    return NodeInfo(conf, status, NodeFacts(start_time=NOW), state, **{"partitions": ("main",), **fields})
