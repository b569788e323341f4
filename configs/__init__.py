"""Presets, installed as `pop3d_jax.configs`."""
