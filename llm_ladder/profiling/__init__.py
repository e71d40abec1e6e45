"""Profiler traces: the timeline of one step, its communication volume, and its straggler."""
