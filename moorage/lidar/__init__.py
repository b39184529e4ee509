"""LiDAR scans, stored as their differences from past drives."""
