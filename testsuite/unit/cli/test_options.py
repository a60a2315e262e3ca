"""The options of sbatch, salloc and srun: command lines, variables, and what a step inherits."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from batchyard.cli import salloc, sbatch
from batchyard.cli.common.console import Console
from batchyard.cli.srun import main, streams
from batchyard.cli.submission import command_context
from batchyard.client.errors import Failure
from batchyard.client.submit import job_environment
from batchyard.client.submit.batch import SBATCH_OPTIONS, build_batch_job, build_payload
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.job_options import record_fields
from batchyard.client.submit.job_spec import build_job_spec, build_request
from batchyard.client.transport.codec import decoder, encode
from batchyard.client.transport.program import Program, StreamRoute
from batchyard.conf.records import Gres
from batchyard.sched.model import environment
from batchyard.sched.model.container import Container
from batchyard.sched.model.job import Identity, Job, JobKind, JobSpec, WarningSignal
from batchyard.sched.model.resources import NodeAllocation, ResourceRequest
from batchyard.sched.model.step import StepSpec
from batchyard.sched.model.step_inheritance import inherit_options

QUIET = Console("test", -1)


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SRUN", "SALLOC"))]:
        monkeypatch.delenv(name)


def context():
    return command_context([], QUIET)


def batch(line):
    argv = [*line.split(), "--wrap", "true"]
    console = Console("sbatch")
    return sbatch.read_batch_job(argv, command_context(argv, console), console)


def srun_fields(line):
    return record_fields(main.COMMAND, main.COMMAND.scan(line.split(), context()).values)


def refusal(function, *arguments):
    with pytest.raises(Failure) as caught:
        function(*arguments)
    return " ".join(caught.value.lines)


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("-Jx", "name", "x"),
        ("-J=x", "name", "=x"),
        ("--job x", "name", "x"),
        ("-J -N2", "name", "-N2"),
        ("-HJ x", "name", "x"),
        ("-J a --job-name=b", "name", "b"),
        ("--nice", "nice", 100),
        ("--nice=-5", "nice", -5),
        ("-t 1:30", "time_limit", 120),
        ("-t 1-2", "time_limit", 26 * 3600),
        ("--signal=B:USR1@30", "warning", WarningSignal(10, 30, True)),
        ("--mail-type=end,BEGIN", "mail_types", ("BEGIN", "END")),
        ("--no-requeue --requeue", "requeue", True),
        ("--requeue --no-requeue", "requeue", False),
        ("-a 1-7:2%2", "array", ((1, 7, 2),)),
    ],
)
def test_job_options(line, field, value):
    assert getattr(batch(line).spec, field) == value


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-N2-4 --tasks-per-node=2", ResourceRequest(2, 4, ntasks_per_node=2)),
        ("-N4 -n2", ResourceRequest(2, 2, ntasks=2)),
        ("--mem=2gb", ResourceRequest(mem_per_node=2048)),
        ("-B 4-4:2-2", ResourceRequest(sockets_per_node=4, cores_per_socket=2)),
        ("--threads-per-core=2 --hint=nomultithread", ResourceRequest(threads_per_core=2)),
        ("--exclusive=mcs", ResourceRequest(exclusive="USER", by_mcs=True)),
        ("--exclusive=topo", ResourceRequest(exclusive="TOPO")),
        (
            "-n1 --tres-per-task=cpu=4,gres/gpu=2",
            ResourceRequest(
                ntasks=1, cpus_per_task=4, gres_per_task=(Gres("gpu", "", 2),), tres_per_task="cpu=4,gres/gpu=2"
            ),
        ),
    ],
)
def test_shapes(line, expected):
    assert batch(line).spec.request == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--time=2h", "2:00:00"),
        ("--mem=1.5G", "write 1536M"),
        ("--mem=1 --mem-per-cpu=1", "mutually exclusive"),
        ("--gpus-per=1", "is ambiguous"),
        ("--partiton=x", "did you mean --partition"),
        ("--hold=1", "doesn't allow an argument"),
        ("--export-file=99999999999", "Invalid --export-file"),
        ("-F /dev/null", "lists no nodes"),
        ("\u2013N2", "an en dash: type a plain -"),
        (" : ".join(["-n1"] * 129), "at most 128 components"),
    ],
)
def test_refusals(line, message):
    assert message in refusal(batch, line)


def test_every_row_of_the_table_names_a_field_that_is_read():
    """A record takes the fields that it has, so a misspelt one would be dropped without a word."""
    of_records = {name for kind in (JobSpec, ResourceRequest, StepSpec, Program) for name in kind.__struct_fields__}
    of_records |= {f"container_{name}" for name in Container.__struct_fields__}
    of_commands = """clusters export fallbacks gpus_per_node immediate mpi retries retry_grow retry_on
        selector wait"""
    named = {getattr(option, "field", "") for each in (sbatch, salloc, main) for option in each.COMMAND.options}
    assert named - of_records == {"", *of_commands.split()}


def test_a_job_is_made_from_its_context_and_not_from_this_process(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("SBATCH_PARTITION", "of-this-process")
    directory = tmp_path / "elsewhere"
    directory.mkdir()
    (directory / "hosts").write_text("a b")
    (directory / "job").write_text("#!/bin/sh\n#SBATCH -F hosts -m plane -N2 -n1\n")
    warnings = []
    submitter = SubmitContext(
        argv=["sbatch", "job"],
        environ={"SBATCH_QOS": "high", "SLURM_DIST_PLANESIZE": "3"},
        directory=str(directory),
        host="login",
        pid=7,
        session_id=5,
        umask=0o027,
        resource_limits={"core": 0},
        nice=4,
        warn=warnings.append,
    )
    job = build_batch_job([SBATCH_OPTIONS.scan(["job"], submitter)], submitter)
    assert job.spec == JobSpec(
        name="job",
        request=ResourceRequest(1, 1, ntasks=1, nodelist=("a", "b")),
        qos="high",
        work_dir=bytes(directory),
        command=bytes(directory / "job"),
        submit_line=b"sbatch job",
        submit_host="login",
        submit_session=5,
    )
    program, packed, _ = build_payload(job, submitter, {})
    assert decoder(Program)(program) == Program(umask=0o027, limits={"core": 0})
    variables = environment.unpack(packed)
    assert (variables["SLURM_SUBMIT_DIR"], variables["SLURM_PRIO_PROCESS"]) == (str(directory), "4")
    assert variables["SLURM_DIST_PLANESIZE"] == "3" and "SBATCH_PARTITION" not in variables
    assert warnings == ["can't run 1 processes on 2 nodes, setting nnodes to 1"] and not capfd.readouterr().err


def test_options_end_at_the_command():
    assert main.COMMAND.scan(["-n2", "-K", "ls", "-l"]) == ({"ntasks": 2, "kill-on-bad-exit": True}, ["ls", "-l"])


def test_srun_refuses_a_second_component_after_its_command():
    assert "No command" in refusal(main.main, ["a", ":", "-n1"], QUIET)


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("-K2", "kill_on_bad_exit", True),
        ("-K0", "kill_on_bad_exit", False),
        ("--cpu-bind=v,ldoms", "cpu_bind", "v,sockets"),
    ],
)
def test_step_options(line, field, value):
    assert srun_fields(line)[field] == value


@pytest.mark.parametrize(
    ("variable", "requeue"), [("SBATCH_REQUEUE=1", True), ("SBATCH_NO_REQUEUE=", False), ("SBATCH_NO_REQUEUE=0", None)]
)
def test_requeue_variables(monkeypatch, variable, requeue):
    monkeypatch.setenv(*variable.split("="))
    assert batch("").spec.requeue is requeue


def test_the_variable_of_an_unsupported_option_is_not_passed_over(monkeypatch, capfd):
    monkeypatch.setenv("SBATCH_DELAY_BOOT", "5")
    batch("")
    assert "--delay-boot has no effect" in capfd.readouterr().err
    monkeypatch.setenv("SBATCH_CONTAINER_TYPE", "tmpfs")
    assert "--container-type is not supported" in refusal(batch, "")


def test_the_dependency_variable_keeps_tasks_and_delays():
    variables = job_environment.submission_variables(batch("-d after:7_2+5:8").fields, context())
    assert variables["SLURM_JOB_DEPENDENCY"] == "after:7_2+5:8"


@pytest.mark.parametrize(
    ("export", "expected"),
    [("NONE", {}), ("A,GONE", {"A": "1"}), ("ALL,A=2", {"A": "2"}), ('B="x,y",C=', {"B": '"x,y"', "C": ""})],
)
def test_export(export, expected):
    assert job_environment.select_exported({"A": "1", "SLURM_X": "x"}, export).variables == expected | {"SLURM_X": "x"}


@pytest.mark.parametrize(
    ("line", "layout"), [("", "bab"), ("-m block", "bab"), ("-n2", "ba"), ("-N1", "b"), ("-w a", "")]
)
def test_a_host_file_lays_the_tasks_out(monkeypatch, line, layout):
    Path("hosts").write_text("b\na # second\nb\n")
    monkeypatch.setenv("SLURM_HOSTFILE", "hosts")
    assert build_request(srun_fields(line), context()).layout == tuple(layout)


@pytest.mark.parametrize(
    ("mode", "route"),
    [
        (b"1", StreamRoute(srun=True, task=1)),
        (b"2", StreamRoute(srun=True)),
        (b"NONE", StreamRoute()),
        (b"%j", StreamRoute(srun=True)),
        (b"%t", StreamRoute(path=b"%t")),
    ],
)
def test_routes_of_two_tasks(mode, route):
    assert streams.route_for(mode, 2) == route


@pytest.mark.parametrize(
    ("of_job", "of_step", "expected"),
    [
        ("-n4 -c2", "", ResourceRequest(ntasks=4, cpus_per_task=2, tres_per_task="cpu=2")),
        ("--ntasks-per-node=2", "-N1", ResourceRequest(1, 1, ntasks_per_node=2)),
        ("--ntasks-per-node=2", "-n3", ResourceRequest(ntasks=3)),
        ("-n4 --mem-per-cpu=1", "--mem=5", ResourceRequest(ntasks=4, mem_per_node=5)),
        ("-n4 --gpus-per-node=1", "-G2", ResourceRequest(ntasks=4, gres_per_job=(Gres("gpu", count=2),))),
        ("-m arbitrary -w b,a*2,b", "", ResourceRequest(ntasks=4, nodelist=("b", "a"), layout=tuple("baab"))),
        ("-m arbitrary -w b,a*2,b", "-n2 -w a", ResourceRequest(ntasks=2, nodelist=("a",))),
    ],
)
def test_a_step_inherits_what_it_does_not_say(of_job, of_step, expected):
    asked = batch(of_job)
    job = Job(1, asked.spec, Identity(0, 0), 0, placement=(NodeAllocation("a", 2), NodeAllocation("b", 2)))
    variables = environment.allocation_variables(job) | job_environment.option_variables(asked.fields)
    defaults = record_fields(main.COMMAND, main.COMMAND.from_environment(variables, context()))
    fields = inherit_options(defaults, srun_fields(of_step), job, has_host_file=False)
    assert build_request(fields, context()) == expected


PIECES = [
    "0",
    "1",
    "2",
    "-",
    ",",
    ":",
    "=",
    "%",
    "*",
    "@",
    "[",
    "]",
    "k",
    "gpu",
    "9" * 10,
    "9" * 19,
    "\udce9",
    "\u00b2",
    " ",
]
PIECES += ["now+", "plane", "arbitrary", "afterok", "gres/", "map_cpu", "per_task", "B", "\u0663"]
VALUES = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@pytest.mark.parametrize("command", [sbatch.COMMAND, salloc.COMMAND, main.COMMAND], ids=lambda command: command.name)
@settings(derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(value=VALUES)
def test_any_value_of_any_option_gives_a_sound_record_or_a_failure(command, value):
    submitter = command_context([value], QUIET)
    for option in command.options:
        try:
            fields = record_fields(command, command.scan([f"--{option.name}={value}"], submitter).values)
            spec = build_job_spec(JobKind.BATCH, fields, submitter, default_name="job", command=[])
        except Failure:
            continue
        assert decoder(JobSpec)(encode(spec)) == spec
