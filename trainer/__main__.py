"""For launchers that take a module: `accelerate launch -m cipr.trainer`."""

from .cli import main

main(prog_name="cipr-train")
