"""A provisioner on a cloud that misbehaves, and a checker of what came of it: docs/faults.md."""
