"""`moorage doctor`: looks at a host and its cluster, changes nothing, and gives each fix."""
