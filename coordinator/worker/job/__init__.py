"""One attempt of a job, and all that its handler can do through `current_job()`."""
