"""The sync and async clients, and the core that they share. Private: import from `coordinator`.

Each operation is written once, as a plan (see `plans`), in the module for its topic.
"""
