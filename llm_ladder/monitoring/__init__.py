"""Run directories while and after they train: `ladder watch`, and the curves of `ladder plot`."""
