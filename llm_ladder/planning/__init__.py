"""`ladder plan`: predicts a run's memory, throughput and cost, and chooses its layout."""
