"""The notebooks, shipped in the wheel as `webvision_nb.nbs`."""
