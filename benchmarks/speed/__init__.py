"""The time and host memory that commands take."""
