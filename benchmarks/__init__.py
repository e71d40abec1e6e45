"""Times the chapters beside their baselines. See docs/performance.md."""
