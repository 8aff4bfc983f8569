"""The one search, and the axes along which it goes."""
