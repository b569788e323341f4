"""A simulated street, written in the nuScenes layout."""
