"""The worker's wiring, its control API and its supervisor."""
