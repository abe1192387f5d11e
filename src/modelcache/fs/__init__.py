"""The cache as a filesystem: the tree, its nodes, and the kernel's requests."""
