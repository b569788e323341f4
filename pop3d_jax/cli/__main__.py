"""python -m pop3d_jax.cli: the `pop3d` command, where it is not on the PATH."""

import sys

from pop3d_jax import cli

sys.exit(cli.main())
