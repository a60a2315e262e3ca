"""PMIx, through which the ranks of Open MPI find each other. srun's part is cli/srun/pmix.py.

In the supervisor:

    server_process   Starts the node's PMIx server before the tasks, and gives them the variables that lead to it.
    directory        The directory that the server and its tasks share.
    handshake        What the supervisor and the server tell each other.

In the server, which runs as the job's user, because libpmix has threads and reads what the tasks send:

    server           The program. It passes on to srun what libpmix cannot answer on this node.
    job_data         What libpmix is told of the step.
    library          libpmix's server interface, through ctypes.
"""
