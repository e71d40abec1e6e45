"""Trains a toy model of every `transformers` family, and compares it with transformers itself."""
