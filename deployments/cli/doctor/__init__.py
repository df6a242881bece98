"""`raygate doctor`: whether a model could start on this machine, and what to do if not."""
