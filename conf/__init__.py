"""Text to typed values. Nothing here imports the rest of batchyard.

files/          slurm.conf and the files beside it, to a Config
values/         Slurm's small languages: host lists, times, sizes, generic resources and expressions
accelerators    the kinds of accelerator, and the variables that tell their runtimes which devices to use
records         Config and its parts, and Record, the base of all that is sent or stored
location        where a cluster's conf and commands are, and the names of its sockets
digest          the one hash function
version         the release of Slurm whose interface this is
"""
