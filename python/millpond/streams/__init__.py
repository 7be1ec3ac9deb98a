"""The current stream and GPU across libraries, and ordering work between streams."""
