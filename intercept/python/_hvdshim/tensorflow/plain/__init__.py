"""TensorFlow where each rank has ordinary batches of its own: under Horovod's partitions, and Adasum."""
