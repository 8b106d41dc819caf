"""Run one as `python -m benchmarks.NAME`. Each checks its results, then times us and the peers."""
