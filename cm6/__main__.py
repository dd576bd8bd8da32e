import sys
from pathlib import Path

if __name__ == "__main__":
    # The working folder may be a stranger's, and torch imports optional packages from anywhere.
    sys.path[:] = [place for place in sys.path if Path(place).resolve() != Path.cwd()]
    from cm6.cli import main

    raise SystemExit(main())
