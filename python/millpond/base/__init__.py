"""Devices, data types, sizes and the Stream class, which all the rest uses."""
