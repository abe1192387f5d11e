"""Directories, the Hub and old caches into snapshots, and the upkeep of a store."""
