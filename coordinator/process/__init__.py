"""Starting, supervising and ending processes, this one too. Nothing here imports `worker`."""
