"""Model directories: resolving and downloading them, and their config, tokenizer and weights."""
