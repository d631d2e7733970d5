"""The adapter for Keras 3, on TensorFlow or PyTorch."""
