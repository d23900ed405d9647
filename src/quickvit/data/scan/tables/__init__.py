"""Label tables: reading one, finding its photos, and telling what its columns mean."""
