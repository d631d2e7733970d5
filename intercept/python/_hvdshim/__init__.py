"""The Python adapter. It is embedded in libhvdshim.so, and tells shim/replica/ what a framework does.

Modules named keras_* and tf_* serve Keras and TensorFlow. Most of the others serve PyTorch, whose sharded
tensors are in torch/.
"""
