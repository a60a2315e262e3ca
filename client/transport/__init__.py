"""Bytes between processes: the event loop, the encoding, and the messages of each kind of connection.

loop           the single-threaded event loop that every daemon and waiting command runs on
codec          records to msgpack and back
channel        length-prefixed messages over a Unix socket
local_rpc      a command's connection to the daemon on its own host
store_reader   a command's connection to the reader of a stopped personal cluster's store
curve          encrypted ZeroMQ sockets, which are all that crosses between hosts
program        what a step runs, and where its streams go
step_io        the messages between srun and the supervisors of its step
tunnel         carries those messages between hosts
listener       the socket on which srun or sbcast waits for the nodes
pmix_messages, broadcast_messages   those between srun and its PMIx servers, and between sbcast and its receivers
workers        a pool of forked processes, for the fork server and slurmstepd
job_namespace  finds the namespaces in which a virtual cluster's jobs run
"""
