import sys

from npumat._cli import main

sys.exit(main())
