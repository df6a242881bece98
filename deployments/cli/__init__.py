"""The commands behind `make serve`, `make check`, `make apply`, `make doctor` and `make models`."""
