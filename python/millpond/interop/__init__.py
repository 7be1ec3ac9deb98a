"""What an adapter of a library is, how one is found, and what adapters are built from."""
