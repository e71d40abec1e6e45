"""Other libraries' training loops, as programs that take the chapters' flags."""
