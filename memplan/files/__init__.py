"""Reading a text file as it was saved, and writing one so that it is whole or untouched."""
