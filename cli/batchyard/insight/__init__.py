"""The subcommands of `batchyard` that show a cluster and its jobs in plain terms.

The module of each subcommand has a click `command`, which is imported only when it is run.

wait           `batchyard wait`, and the helpers for naming and following jobs that the others use too.
logs           `batchyard logs`.
log_printer    Prints one output file as it grows.
why            `batchyard why`. Its text comes from client/insight/.
usage          `batchyard usage`: its options, and its table, CSV and JSON.
usage_totals   Adds up what jobs held, waited and used.
top            `batchyard top`: the event loop and the terminal.
top_snapshot   What `top` shows, worked out from the jobs and nodes of one moment.
top_tables     Its tables of GPUs, nodes, jobs and users.
top_screen     Fits those tables onto the screen.
drawing        Bars, tables and short numbers, drawn with rich.
"""
