"""SLUIDs: ids that each name one run of a job. As in Slurm, one is "s" and 13 base-32 digits.

A run gets a new SLUID each time that it is resized. Its steps and its files keep the original one.
"""

from batchyard.sched.model.job import Job, JobRef

_DIGITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
# From the lowest bits up, the number holds the run, the job id, and how often the run has been resized.
_RUN_BITS = 20
_JOB_ID_BITS = 32

SLUID_PATTERN = f"s[{_DIGITS}]{{13}}"


def sluid(job: Job) -> str:
    return format_sluid(job.id, job.run, len(job.resizes))


def original_sluid(job: Job) -> str:
    return format_sluid(job.id, job.run)


def sluid_number(job_id: int, run: int, resizes: int) -> int:
    """The number that a SLUID spells, which sacct shows as DBIndex."""
    return (resizes << _JOB_ID_BITS | job_id) << _RUN_BITS | run


def format_sluid(job_id: int, run: int, resizes: int = 0) -> str:
    number = sluid_number(job_id, run, resizes)
    digits = (_DIGITS[(number >> shift) & 31] for shift in range(60, -1, -5))
    return "s" + "".join(digits)


def parse_sluid(text: str) -> JobRef:
    """The text must match SLUID_PATTERN."""
    number = 0
    for digit in text.removeprefix("s"):
        number = number * len(_DIGITS) + _DIGITS.index(digit)
    number, run = divmod(number, 1 << _RUN_BITS)
    resizes, job_id = divmod(number, 1 << _JOB_ID_BITS)
    return JobRef(job_id, run=run, resizes=resizes)
