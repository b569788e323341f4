"""Open-vocabulary 3D perception in JAX. Start from `pop3d_jax.pop3d`."""

import os

# Orbax brings gcsfs, which would otherwise ask a cloud metadata server where it is running.
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
