"""Finds the conditions that hang on what memplan cannot know, such as a loss or the time, and tries each both ways."""
