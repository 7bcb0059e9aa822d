import sys

from lsamplers.tools.cli import main

sys.exit(main())
