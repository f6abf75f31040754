"""`coordinator batch`: shell lines as durable jobs. Its SQL is in sql/features/commands/."""
