"""The `raygate` command."""
