"""Open-vocabulary 3D perception in JAX. Start from `pop3d_jax.pop3d`."""
