"""Reaching PostgreSQL: settings, connections, the installer and the embedded server."""
