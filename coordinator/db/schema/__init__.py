"""Installing, upgrading and checking the schema."""
