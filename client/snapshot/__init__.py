"""Frozen copies of git work trees, for `sbatch --snapshot`. All of it runs with the rights of the job's user.

sbatch puts the contents of the work tree's files into a store, and lists them in a manifest. A copy is built from a
manifest, and all jobs with that manifest share it. For each file or directory that is not frozen, such as an ignored
one, the copy has a link to the work tree. What jobs create in the copy is moved to the work tree when they have ended.

The store can build any copy again, and a node does so before a script starts. So an idle copy may be removed without
asking any cluster about its pending jobs.

    lifetime        a job's entering and leaving of a copy, and the removal of idle copies
    changed_links   renames a live file when a job has renamed, replaced or removed its link
    job_files       shows what jobs have written in the work tree, and moves it there
    frozen_copy     builds a copy, and links it to the files that are not frozen
    capture         from a work tree to a manifest, within the size limit
    selection       which files are frozen
    store           the layout of a user's store, its records and its lock
    git             the questions that are put to git
    python_startup  runs in each Python of a job, and turns editable installs to the copy

Paths are bytes, because they need not be UTF-8.
"""
