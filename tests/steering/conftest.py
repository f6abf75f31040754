from tests.trees.conftest import co, kernel

__all__ = ["co", "kernel"]
