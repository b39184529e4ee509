"""What Moorage's processes say to each other, and how it travels."""
