"""The transport that speaks to PostgreSQL itself."""
