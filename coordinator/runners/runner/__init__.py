"""The runner: it claims labelled jobs over HTTP, and runs them one at a time."""
