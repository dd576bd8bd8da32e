"""One optimizer step on the device, with the same bytes on any number of processes."""
