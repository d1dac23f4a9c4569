"""Other tools' token files, read in place and written. All are little-endian."""
