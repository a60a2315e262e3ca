"""`batchyard top`: a live view of the GPUs, the queue and the users, in which a job can be looked into and acted on.

command       The options, and the choice between printing once and the interactive screen.
feed          Follows the controller, and makes a snapshot of the cluster after each change.
snapshot      What is shown, worked out from the jobs and nodes of one moment.
tables        The tables of GPUs, nodes, jobs and users.
views         Which tables each view has, how they share the lines, and the heading above them.

Only these import Textual, which is slow to import:

app           The application, and the keys that concern a job.
main_screen   The heading and the tables.
table_view    One table that scrolls, with a selected row.
job_screens   A job's log, and its `why`.
dialogs       Asks before an action, and asks for a user.
actions       Cancels and reruns a job.
"""
