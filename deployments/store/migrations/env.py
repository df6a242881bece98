"""Alembic runs this file."""

from alembic import context

context.configure(context.config.attributes["connection"], version_table="raygate_alembic", transactional_ddl=True)
context.run_migrations()
