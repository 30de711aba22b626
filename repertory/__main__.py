"""`python -m repertory`."""

import sys

from repertory.launch.cli import main

sys.exit(main())
