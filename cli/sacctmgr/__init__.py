"""sacctmgr: manages and lists clusters, accounts, users, their associations and QOSs.

In reading order:
  main         the subcommands, and the entities that they take
  syntax       a subcommand's words: keys under any of their spellings, conditions, settings and switches
  edits        add, modify and delete; the controller carries them out (sched/handlers/accounts/)
  jobs         modify job
  show         list: the conditions, switches and default format of each entity
  rows         the rows of each listing, from the records that the controller sends
  fields       the columns
  json_output  the same rows as JSON
  flat_file    dump and load
  reservations past and present reservations
  server       ping, the configuration and runaway jobs, which in Slurm are about slurmdbd
"""
