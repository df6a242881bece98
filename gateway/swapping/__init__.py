"""Models with `min: 0` take turns where the cluster cannot hold them all. This package decides who gives way."""
