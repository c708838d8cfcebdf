"""`serve --http`: health, metrics and the dashboard, all read from snapshots of the pool's status."""
