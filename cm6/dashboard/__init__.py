"""What TensorBoard shows of a run. docs/monitoring.md lists the tags."""
