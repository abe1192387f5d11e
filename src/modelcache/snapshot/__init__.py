"""The stored formats: digests, manifests, refs and store keys. Pure, with no I/O."""
