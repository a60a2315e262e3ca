"""The tasks' standard input, output and error.

streams     Connects each task's streams to files, to a terminal or to srun.
files       Opens those files, as the job's user.
pipes       The supervisor's ends of the streams that pass through it.
connection  The connection to an srun or an sattach.
attachments Gives each sattach its copy of the output.
step_log    The lines of --slurmd-debug.
"""
