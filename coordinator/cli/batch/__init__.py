"""`coordinator batch`: shell lines as durable jobs. Its SQL is in sql/70_batches.sql."""
