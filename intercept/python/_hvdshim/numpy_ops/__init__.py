"""What the adapters for Keras and TensorFlow share. Both hand their values over as NumPy arrays."""
