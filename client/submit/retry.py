"""The options --retry, --retry-on and --retry-grow: their parsers, and the RetryPolicy that they make together."""

from batchyard.client import values
from batchyard.client.errors import Failure
from batchyard.client.submit import parsers
from batchyard.client.submit.parsers import RecordFields
from batchyard.sched.model.retry import MAX_GROWTH, MAX_RETRIES, RetryCause, RetryPolicy

# For each name in --retry-grow, the end after which it grows.
_GROWS_AFTER = {"mem": RetryCause.OUT_OF_MEMORY, "time": RetryCause.TIMEOUT}


def parse_count(text: str) -> int:
    retries = parsers.count(text)
    if retries > MAX_RETRIES:
        raise ValueError(f"the largest allowed is {MAX_RETRIES}")
    return retries


def parse_causes(text: str) -> tuple[RetryCause, ...]:
    names = values.parse_list(text.lower())
    if not names or not set(names) <= set(RetryCause):
        raise ValueError(f"it takes some of {', '.join(RetryCause)}")
    return tuple(cause for cause in RetryCause if cause in names)


def parse_growth(text: str) -> tuple[tuple[str, float], ...]:
    """Pairs of a name and its factor."""
    factors = {}
    for item in text.lower().split(","):
        name, _, number = item.strip().partition(":")
        if name not in _GROWS_AFTER or not number.replace(".", "", 1).isdecimal():
            raise ValueError("it takes factors for mem and time, as in mem:2,time:1.5")
        factors[name] = float(number)
        if not 1 <= factors[name] <= MAX_GROWTH:
            raise ValueError(f"a factor is between 1 and {MAX_GROWTH}")
    return tuple(factors.items())


def build_policy(fields: RecordFields) -> RetryPolicy | None:
    """`--retry=0` turns off the retries that a script's #SBATCH lines ask for."""
    if "retries" not in fields:
        for field, option in (("retry_on", "--retry-on"), ("retry_grow", "--retry-grow")):
            if field in fields:
                raise Failure(f"{option} needs --retry, which says how often")
        return None
    if not fields["retries"]:
        return None
    causes = fields.get("retry_on", tuple(RetryCause))
    factors = dict(fields.get("retry_grow", ()))
    for name in factors:
        if _GROWS_AFTER[name] not in causes:
            raise Failure(f"--retry-grow={name} applies after {_GROWS_AFTER[name]}, which --retry-on leaves out")
    return RetryPolicy(fields["retries"], causes, factors.get("mem", 1), factors.get("time", 1))


def fields_of(policy: RetryPolicy | None) -> RecordFields:
    """The fields from which `build_policy` would make this policy."""
    if not policy:
        return {}
    factors = {"mem": policy.memory_growth, "time": policy.time_growth}
    growth = tuple((name, factor) for name, factor in factors.items() if factor != 1)
    return {"retries": policy.retries, "retry_on": policy.causes, "retry_grow": growth}
