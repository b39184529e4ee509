"""Builds images from the definitions in containers/."""
