"""The HTTP service. Its routes are public; nothing in this package is a public Python interface."""
