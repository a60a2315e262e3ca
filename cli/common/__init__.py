"""What several commands use.

console       A command's stdout and stderr.
command       A command's table of options, with --help, --usage and --version.
value_help    The answer to an option whose value is `help`.
query         The options, the context and the output of the commands that query the controller.
layouts       Rows of fields as columns, and the formats that describe them.
interactive   The subcommands of scontrol and sacctmgr.
caller        The process that the user started.
"""
