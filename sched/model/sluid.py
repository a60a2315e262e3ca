"""SLUIDs: ids that each name one run of a job. As in Slurm, one is "s" and 13 base-32 digits."""

from batchyard.sched.model.job import Job, JobRef

_DIGITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_RUN_BITS = 20  # the low bits hold the run, and the others the job id

SLUID_PATTERN = f"s[{_DIGITS}]{{13}}"


def sluid(job: Job) -> str:
    return format_sluid(job.id, job.run)


def format_sluid(job_id: int, run: int) -> str:
    number = job_id << _RUN_BITS | run
    digits = (_DIGITS[(number >> shift) & 31] for shift in range(60, -1, -5))
    return "s" + "".join(digits)


def parse_sluid(text: str) -> JobRef:
    """The text must match SLUID_PATTERN."""
    number = 0
    for digit in text.removeprefix("s"):
        number = number * len(_DIGITS) + _DIGITS.index(digit)
    job_id, run = divmod(number, 1 << _RUN_BITS)
    return JobRef(job_id, run=run)
