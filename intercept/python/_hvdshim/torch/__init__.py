"""The adapter for PyTorch. sharded/ serves the default, and plain/ Horovod's partitions and Adasum."""
