"""The executor that hvdshim.ray and hvdshim.spark share, and the placement for each of the two."""
