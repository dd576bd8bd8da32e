"""A run's record: the ledger, checkpoints, TensorBoard, status and results."""
