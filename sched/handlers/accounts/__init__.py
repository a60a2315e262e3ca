"""sacctmgr's RPCs: adding, modifying, deleting and listing clusters, accounts, users and QOSs.

In reading order:
  rpc           the two entry points, and what follows from a commit
  commands      which function carries out each command, and who may give one at all
  clusters, qos, accounts, users
                what add, modify and delete do to each kind of entity; coordinators are with users
  associations  modifying and deleting associations, which change only through their cluster, account or user
  transaction   the changes of one RPC, with the checks of the caller's rights
  report        the lines that tell the caller what has changed
  where         which records a command's conditions choose, and which keys each command takes
  settings      what each KEY=VALUE does to a record
  job_records   `sacctmgr modify job`
  limit_usage   the usage that `scontrol show assoc_mgr` sets against the limits

sacctmgr itself imports `where` and `settings`, so that it knows the same keys and lists by the same conditions.
"""
