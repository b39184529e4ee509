"""The flusher's side of a history: its frames on disks. It needs no NumPy."""
