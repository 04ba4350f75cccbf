import sys

from darknet_py.cli import main

sys.exit(main())
