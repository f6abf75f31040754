"""The inference gateway: admission in front of model runtimes, under /inference."""
