"""An upstream's reply, in stages: frame it, repair it, then rename it or write it in another protocol."""
