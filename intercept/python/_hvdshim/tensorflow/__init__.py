"""The adapter for TensorFlow. sharded/ serves the default, and plain/ Horovod's partitions and Adasum."""
