"""These benchmarks take measurements that are too slow for the tests."""
