"""The keeper: a tiny privileged process that holds the kernel connection for the worker.

It imports the standard library alone, has no network code, and keeps nothing that a successor
could not get back from a live worker.
"""
