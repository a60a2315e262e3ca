"""What the daemons share.

process      flags, detaching, logs, locks and pid files
rpc_server   the local RPC socket, at which commands make their requests
rate_limit   the RPC server's back-pressure on each user
identities   names for the uid and groups of a caller
link         the messages between the controller and a host
cluster_key  the key that authenticates and encrypts that link
threads      a pool for work that blocks
programs     runs the site's programs, such as ResumeProgram
summarizer   writes and sends a job's summary, as the job's user
forkserver   keeps the commands' fork server running
"""
