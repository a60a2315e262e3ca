"""What several commands use.

console       A command's stdout and stderr.
command       A command's table of options, with --help, --usage and --version.
query         The options, the context and the output of the commands that query the controller.
layouts       Rows of fields as columns, and the formats that describe them.
interactive   The subcommands of scontrol and sacctmgr.
submission    What sbatch, salloc and srun have in common.
caller        The process that the user started.
"""
