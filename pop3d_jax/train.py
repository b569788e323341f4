"""python -m pop3d_jax.train --config PRESET --data DATA --workdir RUN [--config.KEY=VALUE ...]"""

import sys

from pop3d_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
