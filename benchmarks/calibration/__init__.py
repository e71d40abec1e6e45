"""Compares the predictions of `ladder plan` with measurements."""
