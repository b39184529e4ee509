"""Memory tiers: the daemon's side, and the placer that it starts to move pages."""
