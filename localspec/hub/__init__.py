"""Where models come from: the catalogue, downloads, and what is on disk."""
