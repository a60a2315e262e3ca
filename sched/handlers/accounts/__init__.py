"""sacctmgr's RPCs: adding, modifying, deleting and listing clusters, accounts, users and QOSs.

In reading order:
  rpc          the two entry points, and what follows from a commit
  commands     what each command does to each kind of entity
  transaction  the changes of one RPC, with the checks of the caller's rights
  where        which records a command's conditions choose, and which keys each command takes
  settings     what each KEY=VALUE does to a record

sacctmgr itself imports `where` and `settings`, so that it knows the same keys and lists by the same conditions.
"""
