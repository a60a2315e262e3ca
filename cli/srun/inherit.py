"""Which of the options that a job put in the environment still hold for a step that names its own."""

import os

from batchyard.client.submit.job_spec import names_gpus, unrivalled
from batchyard.client.submit.parsers import RecordFields
from batchyard.sched.model.job import Job

_GPU_COUNTS = ("gres_per_job", "gpus_per_node", "gres_per_socket", "gres_per_task", "ntasks_per_gpu")


def step_fields(ambient: RecordFields, explicit: RecordFields, job: Job) -> RecordFields:
    dropped = {"name"}
    # The controller knows the job's own nodes and GPUs, and gives a step as many of them as it can use.
    if ambient.get("min_nodes") == len(job.placement):
        dropped |= {"min_nodes", "max_nodes"}
    if ambient.get("gres_per_job") == job.spec.request.gres_per_job:
        dropped.add("gres_per_job")
    if "gres_per_job" in explicit or "gpus_per_node" in explicit or names_gpus(explicit, "gres_per_node"):
        dropped.update(_GPU_COUNTS)
    if "ntasks" in explicit:
        dropped.add("ntasks_per_node")
    elif "ntasks_per_node" in explicit or ("min_nodes" in explicit and "ntasks_per_node" in ambient):
        dropped.add("ntasks")
    if explicit.get("distribution") == "arbitrary":
        dropped.add("ntasks")
    elif ambient.get("distribution") == "arbitrary" and "distribution" not in explicit:
        if explicit.keys() & {"nodelist", "exclude", "min_nodes", "relative", "ntasks_per_node"}:
            dropped |= {"distribution", "distribution_text"}
        elif "SLURM_HOSTFILE" not in os.environ:
            ambient = ambient | {"nodelist": job.spec.request.layout}
    return {name: value for name, value in unrivalled(ambient, explicit).items() if name not in dropped} | explicit
