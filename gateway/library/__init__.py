"""The public library, for programs that bring their own engine or upstream."""
