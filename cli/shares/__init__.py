"""sprio and sshare."""
