"""How sbatch, salloc and srun refuse an option's value. Scripts match Slurm's words, so the cause follows those.

Slurm exits with 255 where it has only its general complaint, and mostly with 1 where it has other words.
"""

from batchyard.client.options import BAD_OPTION_STATUS, INVALID_VALUE, InvalidValueMessage

_GENERAL = INVALID_VALUE._replace(status=BAD_OPTION_STATUS)
_NUMERIC_OPTIONS = (
    "cores-per-socket",
    "cpus-per-gpu",
    "cpus-per-task",
    "immediate",
    "mincpus",
    "ntasks",
    "ntasks-per-core",
    "ntasks-per-gpu",
    "ntasks-per-node",
    "ntasks-per-socket",
    "sockets-per-node",
    "switches",
    "threads-per-core",
)
_COMPLAINTS = {
    **dict.fromkeys(_NUMERIC_OPTIONS, InvalidValueMessage('Invalid numeric value "{text}" for --{name}. ({cause})')),
    "array": InvalidValueMessage("Invalid job array specification: {cause}"),
    "constraint": InvalidValueMessage("Invalid feature specification: {cause}"),
    "dependency": InvalidValueMessage("Job dependency problem: {cause}"),
    "hint": InvalidValueMessage('unrecognized --hint argument "{text}": {cause}'),
    "nodes": InvalidValueMessage('"{text}" is not a valid node count: {cause}', BAD_OPTION_STATUS),
    "prefer": InvalidValueMessage("Invalid preferred feature specification: {cause}"),
    "propagate": InvalidValueMessage("--propagate={text} is not valid: {cause}"),
}


def complaint_about(option_name: str) -> InvalidValueMessage:
    return _COMPLAINTS.get(option_name, _GENERAL)
