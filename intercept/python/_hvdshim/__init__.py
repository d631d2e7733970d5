"""The Python adapter. It is embedded in libhvdshim.so, and tells shim/replica/ what PyTorch does."""
