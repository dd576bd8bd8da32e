"""The trainer. Importing this package is quick, so that `main` can catch signals before torch has loaded."""

from cm6.train.command import main

__all__ = ["main"]
