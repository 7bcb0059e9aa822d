import sys

from lsamplers.cli import main

sys.exit(main())
