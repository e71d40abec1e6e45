"""Fixtures, toy models and the harness that the tests share."""
