"""The batchyard command, for all that Slurm has no command for.

main                The subcommands and their options.
insight/            why, logs, usage and wait.
top/                The live view of a cluster.
check, rerun, scale The subcommands of those names.
completion          Shell completion for all the commands.

Clusters on this machine, for `up` and `down`:

conf_edit           Adds lines to a conf file, and keeps its other settings.
cluster_directory   The directory of one, and the conf files that are written there.
processes           Finds its processes, and ends them.
daemons             Starts its daemons.
personal            The cluster that starts by itself when there is no configuration.
logout              Where that one's daemons must run to outlive a logout.
shutdown            Stops a cluster, whatever state it is in.

Clusters of several machines:

initial_conf        `init`: their first conf files and key.
units               `units`: the daemons' systemd units.
"""
