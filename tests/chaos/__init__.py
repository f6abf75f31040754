"""Real processes under mixed load and faults, and a checker of what came of it: docs/faults.md."""
