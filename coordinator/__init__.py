"""Share scarce capacity between processes and hosts through PostgreSQL."""
