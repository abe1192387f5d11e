"""What Kubernetes speaks: the start-up taint, admission, and room on a node."""
