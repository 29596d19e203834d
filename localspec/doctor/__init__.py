"""`localspec doctor`: what is installed, whether each card is right, and how fast it is."""
