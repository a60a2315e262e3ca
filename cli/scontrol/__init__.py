"""scontrol: shows and changes jobs, nodes, partitions, reservations and the controller.

main                 The options, and the table of subcommands.
session              What all subcommands use: RPCs with Slurm's ways of reporting errors, and lists of job ids.
actions              hold, requeue, ping and the other subcommands that take no Key=value pairs.
show                 `scontrol show`: finds the entity, and shows host lists by itself.
entities             Fetches and lists each entity that the controller has.
assoc_mgr            `show assoc_mgr`: each limit of the associations and QOSs, with its usage.
local_node           listpids, pidinfo, `show slurmd` and the others about the node that scontrol runs on.
paragraphs           The Key=value layout of one record.
topology             `show topology` and `show topoconf`.
update               `update`, `create` and `delete`: finds the entity, and changes partitions by itself.
update_job           The keys of jobs and steps.
resize_scripts       The scripts with which a job that has shrunk corrects its environment.
update_node          The keys of nodes, and `scontrol power`.
update_reservation   The keys of reservations.
write_config         `scontrol write config`.

Scripts call scontrol in loops, so `entities` and the `update` modules are imported only when they are needed.
"""
