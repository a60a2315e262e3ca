"""Accounts, users, associations and QOS."""
