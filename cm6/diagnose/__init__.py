"""`cm6 diagnose`: why a run's loss has jumped, or is not finite."""
