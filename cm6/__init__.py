"""cm6: a DDP trainer that can prove what the model saw."""

__version__ = "0.2.0"
