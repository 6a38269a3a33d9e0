"""The sides and the workloads of the bench."""
