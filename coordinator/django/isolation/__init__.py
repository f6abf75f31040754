"""Keeps the jobs of a test in its database and, under TestCase, in its transaction."""
