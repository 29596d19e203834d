"""From options to a loaded model: files, devices and the memory plan."""
