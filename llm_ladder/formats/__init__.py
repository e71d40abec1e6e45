"""The files that `ladder` shares with the chapters, and the migrations of their older formats."""
