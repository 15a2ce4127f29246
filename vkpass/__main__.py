"""`python -m vkpass`."""

from vkpass.integrations.cli import main

if __name__ == "__main__":
    main(prog_name="vkpass")
