"""Any command line, message or RPC gives a value or a clear error."""

import contextlib
import os
from decimal import Decimal
from functools import cache

import msgspec
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from msgspec import inspect
from sampling import sample_size
from simulation.rig import USERS, Rig

from batchyard.cli import sbatch
from batchyard.cli.batchyard.completion import slurm_commands
from batchyard.cli.common.console import Console
from batchyard.cli.submission import command_context
from batchyard.client.errors import Failure
from batchyard.client.options import OptionTable
from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.client.transport.local_rpc import RpcRequest, RpcResponse
from batchyard.client.transport.program import Program
from batchyard.conf.values.ranges import parse_ranges
from batchyard.daemon.common import link
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.sched.handlers.dispatch import RPC_HANDLERS
from batchyard.sched.model import calls
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.job import Job, JobKind, JobRef, JobSpec
from batchyard.sched.model.replies import Refused

QUIET = Console("test", -1)


def seeded(examples):
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=sample_size(examples),
        phases=[Phase.explicit, Phase.generate],  # shrinking can take minutes
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
        monkeypatch.delenv(name)


PIECES = [
    *"0127-+,:;=[]()&|?*_.%@ \\'\"#kGT\u0663\u00b2\udce9\n",
    *("0.5", "1e9", "nan", "9" * 10, "9" * 19, "9" * 5000, "now", "gpu", "gres/gpu", "shard", "afterok", "n1", "all"),
    *("none", "yes", "cpu", "block", "plane", "map_cpu:", "mask_gpu:", "0x", "USR1", "root", "PD", "%j", "%.9i"),
]
words = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


def arguments(command):
    def spellings(option, value):
        short = [f"-{letter}{value}" for letter in option.short]
        return st.sampled_from([f"--{option.name}" + f"={value}" * bool(option.metavar), *short])

    options = st.sampled_from([each for each in command.options if each.name not in ("help", "usage", "version")])
    return st.tuples(options, words).flatmap(lambda pair: spellings(*pair))


@pytest.mark.parametrize("command", slurm_commands(), ids=lambda command: command.name)
@seeded(4)
@given(texts=st.lists(words, min_size=4, max_size=4))
def test_every_option_takes_any_value_or_refuses_it(command, texts):
    for option in command.options:
        for text in texts:
            with contextlib.suppress(Failure):
                command.scan(
                    [f"--{option.name}={text}", f"-{option.short}{text}", f"--{text}"], command_context([], QUIET)
                )
            with contextlib.suppress(Failure):
                OptionTable((option,)).from_environment(
                    dict.fromkeys(option.variables, text), command_context([], QUIET)
                )


@seeded(30)
@given(st.lists(arguments(sbatch.COMMAND), min_size=1, max_size=2))
def test_what_sbatch_accepts_from_a_script_the_core_accepts_or_refuses(options):
    with open("job", "wb") as file:
        file.write(os.fsencode("#!/bin/sh\n" + "".join(f"#SBATCH {option}\n" for option in options)))
    with contextlib.suppress(Failure, SystemExit):
        spec = sbatch.read_batch_job(["job"], command_context([], QUIET), QUIET).spec
        ask(Rig(), calls.SubmitJob(b"", decoder(JobSpec)(encode(spec))))


INTEGERS = [*range(-4, 9), 255, 65536, 2**31 - 1, 2**48, 2**63 - 1, 2**64 - 1, -(2**63)]
TEXTS = [
    *("", "a", "b", "main", "gpu", "big", "shard", "mps", "disk", "NODE", "USER", "DRAIN", "RESUME", "RUNNING", "END"),
    *("after", "afterok", "aftercorr", "singleton", "plane", "cyclic", "arbitrary", "a|(", "\0", "%s", "{}", "1"),
    *("State", "Nodes", "MaxTime", "request", "__class__", "TIME_LIMIT_50", "gres/gpu:closest"),
]
LEAVES = {
    inspect.NoneType: st.none(),
    inspect.BoolType: st.booleans(),
    inspect.BytesType: st.sampled_from([b"", b"1", b"/\xff%j\0"]),
    inspect.FloatType: st.sampled_from([0.0, -1.0, 1e6 + 50, 1e18, 1e300, float("inf"), -float("inf"), float("nan")]),
    inspect.DecimalType: st.sampled_from(["0.5", "1.5", "-0.5", "0", "1e-99", "1e99", "NaN", "Inf"]).map(Decimal),
    inspect.CustomType: st.integers(0, 2**70).map(Bits),
    inspect.RawType: st.just(msgspec.Raw(b"\xc0")),
    inspect.StrType: st.sampled_from(TEXTS),
}


def values(kind):
    """Whatever a decoder lets through. A record has only a few of its fields set, so that it gets far."""
    match kind:
        case inspect.IntType(ge=low, le=high):
            return st.sampled_from([n for n in INTEGERS if (low is None or n >= low) and (high is None or n <= high)])
        case inspect.EnumType(cls=members):
            return st.sampled_from(members)
        case inspect.UnionType(types=types):
            return st.one_of(*map(values, types))
        case inspect.VarTupleType(item_type=item) | inspect.ListType(item_type=item):
            return st.lists(values(item), max_size=2).map(tuple)
        case inspect.TupleType(item_types=items):
            return st.tuples(*map(values, items))
        case inspect.DictType(key_type=key, value_type=value):
            return st.dictionaries(values(key), values(value), max_size=2)
        case inspect.StructType():
            return records(kind.cls)
    return LEAVES[type(kind)]


@cache
def records(cls):
    fields = inspect.type_info(cls).fields
    each = {field.name: values(field.type) for field in fields}
    if cls is calls.UpdateJobs:
        changeable = [name for record in (JobSpec, type(JobSpec().request)) for name in record.__struct_fields__]
        each["fields"] |= st.lists(st.sampled_from(changeable), max_size=3).map(tuple)
    required = {field.name for field in fields if field.required}
    optional = [field.name for field in fields if not field.required]
    optional += ["request"] * len(optional) * ("request" in optional)
    some = st.lists(st.sampled_from(optional), max_size=3) if optional else st.just(())
    return some.flatmap(lambda names: st.builds(cls, **{name: each[name] for name in sorted({*required, *names})}))


def any_of(kind):
    return values(inspect.type_info(kind))


@pytest.mark.parametrize("kind", [RpcRequest, RpcResponse, calls.AnyCall, link.ToController, link.ToNode, Job, Program])
@seeded(3)
@given(data=st.data())
def test_any_bytes_decode_or_are_malformed(kind, data):
    whole, decode = encode(data.draw(any_of(kind))), cached_decoder(kind)
    splice = data.draw(
        st.binary(max_size=4) | st.sampled_from([b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xd6\xff"])
    )
    for place in range(len(whole)):
        for mangled in (whole[:place], whole[:place] + splice + whole[place + 1 :]):
            with contextlib.suppress(MalformedMessage):
                decode(mangled)


cached_decoder = cache(decoder)


def ask(rig, call, caller=USERS[1], store=None):
    """As the controller does."""
    with contextlib.suppress(Refused):
        match call:
            case calls.ListJobs():
                encode(list(rig.core.list_jobs(caller, call)))
            case calls.ListNodes():
                encode(list(rig.core.list_nodes(caller, call)))
            case calls.ListJobHistory():
                encode(list(store.read_history(rig.core.restrict_history(caller, call))))
            case calls.ReadPayload():
                rig.core.find_job_to_read(caller, call.job)
            case _ if type(call) in RPC_HANDLERS:  # the controller answers the others itself
                cached_decoder(list[RpcResponse])(encode([RpcResponse(answer) for answer in rig.call(call, caller)]))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with contextlib.closing(SqliteStore(str(tmp_path_factory.mktemp("state")))) as store:
        yield store


WEIGHTY = calls.SubmitJob, calls.SubmitJob, calls.CreateStep, calls.UpdateJobs, calls.WillRun


@seeded(30)
@given(
    st.lists(st.one_of(any_of(calls.AnyCall), *map(any_of, WEIGHTY)), min_size=1, max_size=3), st.sampled_from(USERS)
)
@example([calls.SubmitJob(b"", JobSpec(deadline=float(text))) for text in ("inf", "nan")], USERS[1])
@example(
    [calls.KillJobs((JobRef(4, tasks),)) for tasks in (((7, 1, 0),), ((0, 2**62, 1), (2**63 - 1, 0, 1)))], USERS[1]
)
def test_the_core_answers_any_rpc_that_decodes(store, odd_rpcs, caller):
    rig = Rig()
    for spec in (
        JobSpec(request=rig.gpus(2)),
        JobSpec(kind=JobKind.DETACHED),
        JobSpec(hold=True),
        JobSpec(array=parse_ranges("0-5"), array_throttle=1),
    ):
        rig.submit(spec, USERS[1])
    for call in odd_rpcs:
        with contextlib.suppress(MalformedMessage):
            call = cached_decoder(calls.AnyCall)(encode(call))
            ask(rig, call, caller, store)
    rig.wait(100)
    rig.restart()
    for job in list(rig.cluster.jobs):
        rig.finish(job)
