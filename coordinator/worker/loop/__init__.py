"""A worker: it registers, exchanges outcomes for jobs, and stops."""
