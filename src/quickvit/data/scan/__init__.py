"""From folders and label tables to samples: each photo with its labels, its split and its group."""
