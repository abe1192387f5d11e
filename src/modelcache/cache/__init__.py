"""The node's cache: the CAS, the scheduler that fills it, eviction, and the catalog."""
