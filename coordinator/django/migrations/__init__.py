"""An empty migration for each version of the schema, so that `migrate --check` sees an upgrade.

The work is done in install.py, before any migration runs and outside of its transaction.
"""
