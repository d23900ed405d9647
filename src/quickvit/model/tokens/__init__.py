"""Ways of giving the blocks fewer tokens."""
