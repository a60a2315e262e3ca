"""The controller's side of its links with the other hosts, each of which runs a slurmd or a sackd.

listener      the encrypted socket that the hosts connect to
port_sharing  shares its TCP port with HTTP, while metrics are switched on
sessions      numbers each host's messages, so that none is lost or repeated unnoticed
registrar     checks a host when it registers, and forgets it when it falls silent
reconfigure   `scontrol reconfigure`, which waits for every host's answer
"""
