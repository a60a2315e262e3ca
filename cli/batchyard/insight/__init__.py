"""The subcommands of `batchyard` that show a cluster and its jobs in plain terms.

The module of each subcommand has a click `command`, which is imported only when it is run.

wait           `batchyard wait`, and the helpers for following jobs that `logs` uses too.
logs           `batchyard logs`.
log_printer    Prints one output file as it grows.
why            `batchyard why`. Its text comes from client/insight/.
usage          `batchyard usage`: its options, and its table, CSV and JSON.
usage_totals   Adds up what jobs held, waited and used.
drawing        Bars, tables and short numbers, drawn with rich.
"""
