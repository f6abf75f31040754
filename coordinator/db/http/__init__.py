"""Reaching the database through `coordinator serve`. Only `wire` may be loaded without httpx."""
