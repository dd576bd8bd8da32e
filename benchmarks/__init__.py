"""Measurements that take too long for the tests. Run each from the checkout, as `python -m benchmarks.NAME`."""
