"""From the options of a job and its step to what they get. The counts are Slurm's, but for the tests that say not."""

from typing import NamedTuple

import pytest
from msgspec.structs import replace
from simulation.rig import Rig

from batchyard.cli.srun.main import COMMAND as SRUN
from batchyard.cli.srun.step_records import SrunInvocation, build_step_spec
from batchyard.client.errors import Failure
from batchyard.client.submit.batch import SBATCH_OPTIONS, build_batch_job
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.job_options import record_fields
from batchyard.conf.records import Config, Device, Hardware, NodeConf, PartitionConf, Settings
from batchyard.sched.model import calls, environment, node_reports
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.node import CONTROLLER, NodeFacts
from batchyard.sched.model.replies import Refusal
from batchyard.sched.model.step_inheritance import inherit_options
from batchyard.sched.policy.cpu_bind import default_cpu_bind

# Two sockets of four cores, with two GPUs on each.
GPUS = tuple(Device("gpu", index=index, cores=tuple(range(4))) for index in (0, 1))
GPUS += tuple(Device("gpu", index=index, cores=tuple(range(4, 8))) for index in (2, 3))
PLAIN = Hardware(8, 1, 2, 4, 1, 16000, devices=GPUS)
THREADED = replace(PLAIN, cpus=16, threads_per_core=2)
RESTRICTED = replace(PLAIN, restricted_cores_per_gpu=1, devices=tuple(replace(gpu, shards=8) for gpu in GPUS))


class Counts(NamedTuple):
    """For each node."""

    tasks: list[int]
    cpus: list[int]
    gpus: list[int]


def counts(placement):
    gpus = [sum(gres.count for gres in allocated.gres) for allocated in placement]
    return Counts([each.tasks for each in placement], [each.cpu_count for each in placement], gpus)


def context(environ):
    return SubmitContext([], environ, "/", "host", 1, 1, 0, {}, 0, warn=lambda text: None)


class TwoNodes(Rig):
    watch_nodes = False

    def __init__(self, hardware=PLAIN, node_binding=("", ""), partition_binding="", **settings):
        self.config = Config(
            settings=Settings(select_parameters=("cr_core",), **settings),
            nodes=tuple(
                NodeConf(name, name, name, hardware=hardware, cpu_bind=binding)
                for name, binding in zip("ab", node_binding, strict=True)
            ),
            partitions=(PartitionConf("main", ("a", "b"), default=True, cpu_bind=partition_binding),),
        )
        self.start()

    def restart(self):
        self.load()
        for node in (CONTROLLER, "a", "b"):
            self.handle(node_reports.NodeRegistered(node, NodeFacts("first", start_time=1), ()))

    def accepted(self, call):
        answer, *_ = self.call(call)
        if isinstance(answer, Refusal):
            raise Failure(answer.message, answer.detail)
        return answer

    def sbatch(self, options):
        line = SBATCH_OPTIONS.scan([*options.split(), "--wrap=true"], context({}))
        submitted = self.accepted(calls.SubmitJob(self.token(), build_batch_job([line], context({})).spec))
        self.wait(0)
        return self.cluster.jobs[submitted.job]

    def srun(self, job, options):
        inside = context(environment.allocation_variables(job))
        given, operands = SRUN.scan([*options.split(), "true"], inside)
        defaults = record_fields(SRUN, SRUN.from_environment(inside.environ, inside))
        fields = inherit_options(defaults, record_fields(SRUN, given), job, has_host_file=False)
        spec = build_step_spec(SrunInvocation(inside, given, fields, operands, None, own_job=False), job, False)
        return self.accepted(calls.CreateStep(self.token(), job.id, spec)).step


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-N1 -n2 --gpus-per-node=1 --gpus-per-task=1", "Requested node configuration is not available"),
        ("-N2 --gpus-per-node=2 --gpus-per-task=1", "calls for --ntasks=4 and not 2"),
        ("-n1 --gres=gpu:1 --gpus-per-task=2", "--gpus >= --gpus-per-task"),
        ("-n2 --gres=gpu:3 --gpus-per-task=2", "not multiple of --gpus-per-task"),
        ("-N1 --ntasks-per-node=1 --gres=gpu:2 --gpus-per-task=1", "differ from --ntasks-per-node"),
        ("-n2 --gpus=3 --gpus-per-task=1", "differ from -n/--ntasks"),
        ("-N2 --gpus=2 --gpus-per-task=2", "differ from -n/--ntasks"),
        ("-N1 --gpus=4 --gres=gpu:2", r"required nodes \(2\)"),
        ("--gpus=1 --gres=gpu:2", "Failed to ensure --gpus >="),
        ("--gres=gpu:2 --gpus-per-socket=1 --sockets-per-node=1", "differ from --sockets-per-node"),
        ("-N1 -c2 --gpus-per-task=1", "without either --gpus or -n"),
        ("-N1-2 --ntasks-per-node=2 --gpus-per-task=1", "without either --gpus or -n"),
        ("-n3 --ntasks-per-gpu=2", "multiple of --ntasks-per-gpu"),
        ("-n4 --gpus=2 --ntasks-per-gpu=1", "more than --gpus=2"),
        ("-N1 -n4 --gres=gpu:2 --ntasks-per-gpu=1", "Requested node configuration is not available"),
        ("--ntasks-per-gpu=2", "needs either"),
        ("-n3 --gpus=1 --cpus-per-gpu=1", "more than the 1 CPUs"),
        ("--threads-per-core=1 --ntasks-per-core=2", "can not be bigger"),
        ("--mem-per-gpu=1G", "did not request any GPU"),
    ],
)
def test_a_job_whose_options_contradict_each_other_is_refused(options, cause):
    with pytest.raises(Failure, match=cause):
        TwoNodes().sbatch(options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-N1 -n1 --gres=gpu:4 --ntasks-per-gpu=1", Counts([4], [4], [4])),
        ("-n2 --gpus=3 --ntasks-per-gpu=2", Counts([6], [6], [3])),
        ("-N2 --ntasks-per-gpu=2", Counts([2, 2], [2, 2], [1, 1])),
        ("-N1 --gpus=4 --gpus-per-task=1", Counts([4], [4], [4])),
        ("-n3 --ntasks-per-node=2 --gpus-per-task=1", Counts([2, 1], [2, 2], [2, 1])),
        ("-n1 --ntasks-per-node=2 --gpus=1", Counts([1], [1], [1])),
        ("-n3 --gres=gpu:2 --gpus-per-task=1", Counts([2, 1], [2, 2], [2, 2])),
        ("-N2 -n3 --ntasks-per-node=2", Counts([2, 1], [2, 2], [0, 0])),
        ("-n3 --gres=gpu:2 --cpus-per-gpu=1", Counts([2, 1], [2, 2], [2, 2])),
        ("-N1 --sockets-per-node=2 --cores-per-socket=2", Counts([4], [4], [0])),
        ("-N1 -n2 --ntasks-per-node=1 --gpus=2 --cpus-per-gpu=1", Counts([2], [2], [2])),
        ("-n1 --ntasks-per-node=2 --gpus=1 --exclusive", Counts([1], [8], [4])),
        ("--ntasks-per-socket=2", Counts([1], [2], [0])),
        ("-c8 --sockets-per-node=1 --gpus-per-socket=1", Counts([1], [8], [2])),
    ],
)
def test_counts_that_a_job_implies(options, expected):
    assert counts(TwoNodes().sbatch(options).placement) == expected


@pytest.mark.parametrize(
    ("job", "step", "expected"),
    [
        ("-n4 --gpus-per-task=1", "-n2 --gpus=2 --exact", Counts([2], [2], [2])),
        ("-n4 --gpus-per-task=1", "-n2 --gres=gpu:1 --exact", Counts([2], [2], [1])),
        ("-n2 --gpus-per-task=2", "--gpus=1", Counts([2], [2], [4])),
        ("--gres=gpu:4 --ntasks-per-gpu=2", "--gpus=2 --exact", Counts([4], [4], [2])),
        ("-N1 -n1 --gpus=3 --cpus-per-gpu=1", "-n4", Counts([4], [3], [3])),
        ("-N1 -n4", "-n2 --ntasks-per-node=1", Counts([2], [4], [0])),
        ("-N2 -n2 --ntasks-per-node=2", "-N2", Counts([2, 2], [2, 2], [0, 0])),
        ("-N1 -n4", "-n12 -O --exact", Counts([12], [4], [0])),
        ("-N1 --exclusive --ntasks-per-socket=2 -c2", "", Counts([4], [8], [0])),
        ("-N1 --exclusive --sockets-per-node=1 --gpus-per-socket=1", "", Counts([1], [8], [4])),
    ],
)
def test_what_a_step_inherits(job, step, expected):
    rig = TwoNodes()
    assert counts(rig.srun(rig.sbatch(job), step).placement) == expected


@pytest.mark.parametrize(
    ("job", "step", "cause"),
    [
        ("--gpus-per-node=2", "--gres=gpu:1", "mutually exclusive"),
        ("-n2 --gpus-per-task=1", "--ntasks-per-gpu=1", "mutually exclusive"),
        ("-n2 --gpus-per-node=2", "--gpus-per-task=2", "Invalid generic|More processors"),
        ("-n2 --gpus-per-task=1 --cpus-per-gpu=2", "-c1", "mutually exclusive"),
        ("--threads-per-core=1", "--threads-per-core=2", "more threads per core"),
        ("-N2 --gres=gpu:2", "-N2 --gpus=1", "less than -N"),
        ("-n3 --gpus-per-node=2", "-n4 --cpus-per-gpu=1", "More processors requested"),
    ],
)
def test_a_step_that_contradicts_its_job_is_refused(job, step, cause):
    rig = TwoNodes()
    running = rig.sbatch(job)
    with pytest.raises(Failure, match=cause):
        rig.srun(running, step)


def test_unlike_in_slurm_ntasks_per_node_is_count_enough_for_gpus_per_task():
    assert counts(TwoNodes().sbatch("--ntasks-per-node=2 --gpus-per-task=1").placement) == Counts([2], [2], [2])


def test_unlike_in_slurm_a_job_without_gpus_may_have_fewer_tasks_than_ntasks_per_node():
    assert counts(TwoNodes().sbatch("-n1 --ntasks-per-node=4").placement) == Counts([1], [1], [0])


def test_unlike_slurm_a_job_gets_neither_fewer_gpus_nor_more_cpus_than_it_asks_for():
    rig = TwoNodes()
    with pytest.raises(Failure, match="6 gpu on one node"):
        rig.sbatch("-N1 --gpus=6")
    assert counts(rig.sbatch("--gpus=6 --cpus-per-gpu=1").placement).cpus == [4, 2]


@pytest.mark.parametrize(
    ("job", "step", "expected"),
    [
        ("-n2 --gpus-per-task=1", "-n1 --gpus-per-task=2", Counts([1], [2], [2])),
        ("-N2 -n2 --gpus=6", "-N1 -n1", Counts([1], [1], [4])),
        ("-N2 -n4", "--ntasks-per-node=1", Counts([1, 1], [3, 1], [0, 0])),
        ("--gpus-per-node=2", "--gres=gpu:0.5", Counts([1], [1], [0.5])),
    ],
)
def test_unlike_slurm_a_step_s_own_counts_hold(job, step, expected):
    rig = TwoNodes()
    assert counts(rig.srun(rig.sbatch(job), step).placement) == expected


def test_threads_that_are_left_idle_are_held_but_not_counted():
    rig = TwoNodes(THREADED)
    job = rig.sbatch("-n1 -c2 --hint=nomultithread")
    assert counts(job.placement).cpus == [4]
    assert environment.job_variables(job, "test")["SLURM_JOB_CPUS_PER_NODE"] == "2"


def test_one_thread_for_each_core_does_not_make_a_step_exact():
    rig = TwoNodes(THREADED)
    assert counts(rig.srun(rig.sbatch("-N1 --exclusive --threads-per-core=1"), "").placement).cpus == [16]


def test_tasks_are_divided_so_that_no_core_is_half_empty():
    assert counts(TwoNodes(THREADED).sbatch("-N2 -n8").placement) == Counts([6, 2], [6, 2], [0, 0])


def test_an_exclusive_job_has_memory_for_all_its_gpus():
    [allocated] = TwoNodes().sbatch("--gpus=1 --exclusive --mem-per-gpu=100").placement
    assert allocated.resources.memory == 400


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ("-N1 -n4", [2, 3, 6, 7]),
        ("-n1 --gpus=1", [0]),
        ("-n1 -c5 --gpus=1", [0, 2, 3, 6, 7]),
        ("-n1 -c8 --gpus=4", [0, 1, 2, 3, 4, 5, 6, 7]),
        ("-N2 -n2 -c6 --gpus=4", [0, 2, 3, 4, 6, 7]),
        ("-n1 -c6 --gres=shard:2", [0, 1, 2, 3, 6, 7]),
        ("-N1 --exclusive", [0, 1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_restricted_cores_come_only_with_their_gpus(options, cpus):
    allocated, *_ = TwoNodes(RESTRICTED).sbatch(options).placement
    assert list(set_bits(allocated.resources.cpus)) == cpus


@pytest.mark.parametrize(
    "options", ["-N1 -n5", "-c6 --gpus=1", "-c6 --gres=shard:1", "-c4 --gpus=1 --gres-flags=enforce-binding"]
)
def test_a_job_that_needs_the_cores_of_other_gpus_is_refused(options):
    with pytest.raises(Failure, match="Requested node configuration is not available"):
        TwoNodes(RESTRICTED).sbatch(options)


@pytest.mark.parametrize(
    ("of_nodes", "of_partition", "expected"),
    [(("cores", "cores"), "none", "cores"), (("cores", ""), "none", "none"), (("cores", "none"), "", "sockets")],
)
def test_the_default_binding_is_the_nodes_then_the_partition_s_then_the_cluster_s(of_nodes, of_partition, expected):
    rig = TwoNodes(PLAIN, of_nodes, of_partition, task_plugin_parameters=("sockets",))
    job = rig.sbatch("-N2")
    assert default_cpu_bind(rig.cluster, job, job.placement) == expected
