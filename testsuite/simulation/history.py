"""What the pretend store answers when the core recalls a job that has left memory."""

from batchyard.conf.values import ranges
from batchyard.sched.model.job_progress import JobProgress, PurgedJobInfo, progress_of


def recall(question, records, live):
    """`records` has the latest run of every job that there ever was, by id, and `live` the ids of those in memory."""
    job = records.get(question.job)
    if not job:
        return PurgedJobInfo(question)
    if job.id != job.array_id:
        return PurgedJobInfo(question, progress_of(job))
    members = [each for each in records.values() if each.array_id == job.id and each.id not in live]
    if question.task is not None and ranges.contains(job.spec.array, question.task):
        (record,) = (each for each in members if ranges.contains(each.tasks, question.task))
        return PurgedJobInfo(question, progress_of(record))
    failures = tuple(each.tasks for each in members if each.failed)
    whole = JobProgress(max((progress_of(each).start_time for each in members), default=0), True, bool(failures))
    return (
        PurgedJobInfo(question, whole, job.spec.array, failures)
        if question.failures_after
        else PurgedJobInfo(question, whole)
    )
