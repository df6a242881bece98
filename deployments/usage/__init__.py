"""An ingress's part in usage: it writes records, keeps keys to their budgets, and reads reports."""
