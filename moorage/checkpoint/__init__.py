"""The checkpoint library, its flusher and its file format."""
