"""The store as one SQLite file in StateSaveLocation.

store          `SqliteStore`: opening, migrating and committing
schema         the tables, and the migrations between formats
job_records    a job to a row of `jobs`, and back
snapshot       loads the live state, and checks a file for damage without changing it
history        the reads for sacct, job logs and the change feed
purged_jobs    what became of jobs that have left the controller's memory
offline        `OfflineStore`: reads a store that no controller has open
files          the database as files on a disk
backup         `batchyard backup` and `batchyard restore`
"""
