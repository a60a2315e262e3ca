"""Turns the controller's records into output fields and into Slurm's JSON, for an explicit viewer.

Nothing here reads the environment or the clock, asks who the current user is, or prints. The caller says all that in a
ViewContext. Times are shown in the host's time zone, and users and groups under the host's names for them.

context          Who is looking, when, and with which display options.
job_view         A job or a step, with the values that are derived from its record.
node_view        A node, its states, and the groups of nodes that make a line of sinfo.
accounting_row   A line of sacct or sstat.
job_selection    Which jobs and steps a user's ids and states stand for.
field            What a field is, and how rows are sorted by fields.
fields/          The tables of fields, one for each type of row.
data_parser/     Slurm's JSON.
resources        Sizes, TRES and GRES as text.
escaping         Makes users' text safe to show.
"""
