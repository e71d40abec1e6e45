"""From the user's files to packed sequences: the stages of `ladder prepare`."""
