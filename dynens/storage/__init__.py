"""Saved models: a JSON manifest, safetensors for arrays, and skops for learners. Pickle is never used."""
