"""The one assessment of a job on a card, and the one function that turns its grounds into a verdict."""
