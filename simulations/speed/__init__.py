"""The parts of `bench_speed.py`. Each measurement runs in a process of its own."""
