"""Chooses bandwidths by how well they predict rows that are held out."""
