"""Writes one page of values and throughput from a real GPU: python3 -m benchmarks.gpu_report."""
