"""Runs the .sql files of the same number. To add a revision, copy this file to the next one."""

from coordinator.db.revision import from_sql

revision, down_revision, upgrade = from_sql(__file__)
