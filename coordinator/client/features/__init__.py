"""What the clients offer beyond tickets, leases and jobs: one module for each feature."""
