"""Several processes: how they find each other, and how DDP or FSDP adds up their gradients."""
