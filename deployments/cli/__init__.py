"""The commands behind `make serve`, `make check`, `make apply` and `make models`."""
