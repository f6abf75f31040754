"""What a program declares: tasks, their arguments, and hooks."""
