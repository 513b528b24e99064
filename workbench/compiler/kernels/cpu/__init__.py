"""CPU kernels. Each gives a workload, its default schedule and, from the same rule, its search space."""
