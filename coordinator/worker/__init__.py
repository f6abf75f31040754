"""Declaring tasks and running their jobs.

Each folder builds on those before it: `tasks` declares, `job` is what a handler sees, `execution`
turns one attempt into an `Outcome`, and `loop` exchanges outcomes for new jobs.
"""
