"""A package, so that pytest stops the service that these tests share once they are over."""
