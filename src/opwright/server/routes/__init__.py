"""A module for each route. Its `answer` reads an `Exchange` and replies to it."""
