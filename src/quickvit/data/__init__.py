"""From a folder of photos to batches on the device."""
