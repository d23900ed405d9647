"""What the speedrun preset adds to training from scratch: a size to suit the time, and a whitened stem."""
