"""ComputeHorde's volume manager protocol: a job's volumes become one snapshot under the mount."""
