"""The controller's durable state: jobs, steps, nodes, accounting entries, scripts and the change feed.

    protocol     `Store`, the interface that the rest of the controller uses
    change_feed  which changes of state a saved job adds to the feed, whatever the database
    sqlite/      the implementation, which holds all of the SQL

testsuite/unit/test_store_contract.py holds every implementation to the same behaviour.
"""
