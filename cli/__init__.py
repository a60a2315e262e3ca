"""The commands: arguments in, text out. Each is a thin user of the client, under the command's own name.

launcher      What an installed command starts with. It hands over to the fork server if there is one.
command_line  Hides the secrets on a command's line from `ps`.
entry         Finds a command by the program's name, and turns its failures into lines and an exit status.
common/       What several commands use.
sbatch, salloc, srun/                  Submit and run jobs.
submission, defined_options            What those three share, and their list of options under --verbose.
other_user                             sbatch --uid and --gid.
sattach, swait                         Attach to a step, and wait for steps.
sbcast, broadcast                      Copy files to a job's nodes.
squeue, sinfo, sacct, sstat, sdiag     Show jobs, nodes, history and statistics.
seff                                   Compares what a job used with what it asked for.
scancel, scontrol/                     Change jobs, nodes, partitions and reservations.
sacctmgr/, sshare, sprio               Accounts, fair share and priorities.
batchyard/    The `batchyard` command: sets clusters up, and has why, logs, wait, rerun, usage and top.
summarize     Writes a job's summary for a mail, or sends it for --notify. The daemons run it.
simulate/     Replays a trace of jobs through the scheduler.
forkserver/   A process that has the commands imported already: one optional speed-up.
"""
