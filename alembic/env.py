"""Runs the due revisions for coordinator.db.schema.migration, which owns the transaction.

The search path names only our schema, so the version table lands there too, apart from any that
the application keeps.
"""

from alembic import context

context.configure(
    connection=context.config.attributes.get("connection"),
    dialect_name="postgresql",
    version_table="_revision",
    transactional_ddl=False,
)
context.run_migrations()
