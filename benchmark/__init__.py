"""A package, or the benchmark.py beside a script here would be imported under this name."""
