"""The paths that stored pickles name. They must never move."""
