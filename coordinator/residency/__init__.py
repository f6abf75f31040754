"""The agent of a host, and its runtime adapters. Nothing here is a public Python interface."""
