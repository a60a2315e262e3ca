"""What the pretend store answers when the core looks up a job that it has purged."""

from batchyard.conf.values import ranges
from batchyard.sched.model.job_progress import JobProgress, PurgedJobInfo, progress_of


def look_up_purged_job(lookup, records, in_memory):
    """`records` has the latest run of every job that there ever was, by id. `in_memory` has the ids of the unpurged."""
    job = records.get(lookup.job)
    if not job:
        return PurgedJobInfo(lookup)
    if job.id != job.array_id:
        return PurgedJobInfo(lookup, progress_of(job))
    purged = [each for each in records.values() if each.array_id == job.id and each.id not in in_memory]
    if lookup.task is not None and ranges.contains(job.spec.array, lookup.task):
        (record,) = (each for each in purged if ranges.contains(each.tasks, lookup.task))
        return PurgedJobInfo(lookup, progress_of(record))
    failures = tuple(each.tasks for each in purged if each.failed)
    last_start = max((progress_of(each).start_time for each in purged), default=0)
    whole = JobProgress(last_start, finished=True, failed=bool(failures))
    if lookup.failures_after:
        return PurgedJobInfo(lookup, whole, job.spec.array, failures)
    return PurgedJobInfo(lookup, whole)
