"""The Python adapter. It is embedded in libhvdshim.so, and tells shim/distribute/ what a framework does.

Each framework has a package. The modules beside those packages serve every Python process of a rank.
"""
