"""Small programs that exercise one op each, for comparing one device with another."""
