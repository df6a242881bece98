"""Models with `min: 0` give way to each other. `gateway/swapping` has the rules, and this package applies them.

Each ingress reports its open calls (`demand.py`) to the scheduler (`scheduler.py`), which runs in Serve's controller.
"""
