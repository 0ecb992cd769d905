"""`python -m neuraltypes`."""

import sys

from neuraltypes.cli import main

if __name__ == "__main__":
    sys.exit(main())
