"""What the three routes of a language model share."""
