"""What a script or a notebook calls: `cm6.prepare_arrays`, `cm6.fit` and `cm6.Run`."""
